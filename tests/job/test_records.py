import pytest

from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.records import load_records
from fsdp_dp.job.tasks.causal import Examples, collate
from fsdp_dp.job.tasks.task import IGNORED

LINES = ["Café visit", "one record\u2028with a separator", "last"]


@pytest.fixture
def read(tmp_path):
    def read(raw, *overrides):
        (tmp_path / "data.txt").write_bytes(raw)
        base = [f"data.path={tmp_path / 'data.txt'}", "train.batch_size=1", "data.eval_fraction=0"]
        return load_records(load_config("quickstart", [*base, *overrides]))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n"])
def test_a_line_is_a_record_however_the_file_was_saved(read, encoding, ending):
    assert read(ending.join(LINES).encode(encoding)).train == LINES


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("fine\nsecret café".encode("latin-1"), "line 2: not valid UTF-8"),
        ("secret".encode("utf-16-le"), "line 1: holds a NUL byte"),
        (b"\n \n", "holds no text"),
    ],
)
def test_broken_files_are_named_and_not_quoted(read, raw, message):
    with pytest.raises(JobError, match=message) as error:
        read(raw)
    assert "secret" not in str(error.value)


def test_too_few_records(read):
    with pytest.raises(JobError, match=r"2 training records, fewer than train\.batch_size"):
        read(b"a\nb", "train.batch_size=3")


def test_removing_a_record_moves_no_other_between_the_sides(read):
    lines = [f"record {n}" for n in range(200)]
    full, less = (read("\n".join(x).encode(), "data.eval_fraction=0.2") for x in (lines, lines[1:]))
    assert sorted(full.train + full.held_out) == sorted(lines)
    assert 20 < len(full.held_out) < 60
    assert [record for record in full.train if record != lines[0]] == less.train


def test_records_are_cut_and_padded_but_never_packed():
    examples = Examples([[1, 2, 3, 4, 5, 6], [7, 8]], max_length=3)
    inputs, targets = collate([examples[0], examples[1]])
    assert (len(examples), examples.cut) == (2, 1)
    assert inputs.tolist() == [[1, 2, 3], [7, 0, 0]]
    assert targets.tolist() == [[2, 3, 4], [8, IGNORED, IGNORED]]
