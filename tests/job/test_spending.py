"""One ε over several runs."""

import json
import shutil
from unittest import mock

import pytest
import torch
from opacus.accountants import RDPAccountant
from safetensors.torch import load_file

from fsdp_dp.job import train
from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.output import OutputDir
from fsdp_dp.job.spending import SAME_SEED, RunPlan, Spending
from tests.job.test_tasks import ROWS
from tests.support.jobs import metrics, run_job, save_pretrained, write_rows
from tests.support.pool import RankFailed

slow = pytest.mark.slow
SMALL = ["data.path=train.jsonl", "data.eval_path=held.jsonl", "train.steps=3"]
SMALL += ["privacy.noise_multiplier=2", "model.width=8", "model.layers=1"]


@pytest.fixture
def run(pool, tmp_path):
    write_rows(tmp_path / "train.jsonl", ROWS * 32)
    write_rows(tmp_path / "held.jsonl", ROWS)

    def run(name, *overrides, config="quickstart", job=run_job):
        if any(entry.startswith("privacy.target") for entry in overrides):
            overrides = (*overrides, "privacy.noise_multiplier=null")
        pool.run(1, job, tmp_path, config, *SMALL, f"output_dir={name}", *overrides)
        return json.loads((tmp_path / name / "privacy.json").read_text())

    return run


def by_opacus(*history):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)


@pytest.mark.parametrize(
    "model",
    [
        [],
        pytest.param(["model.name=base"], marks=slow),
        pytest.param(["model.name=base", "lora.rank=2"], marks=slow),
    ],
)
def test_a_run_goes_on_from_anothers_model_and_epsilon(run, tmp_path, model):
    save_pretrained("llama", tmp_path / "base")
    run("a", *model)
    with pytest.raises(JobError, match="adds to its ε: set start_from="):
        OutputDir(tmp_path / "a", load_config("quickstart"), "").check()
    second = run("b", *model, "start_from=a", "privacy.noise_multiplier=3", "train.batch_size=12")
    assert second["epsilon"] == by_opacus((2, 0.25, 3), (3, 0.125, 3))
    losses = [metrics(tmp_path / name, "eval_loss") for name in "ab"]
    assert losses[0][0] != pytest.approx(losses[0][-1])
    assert losses[1][0] == pytest.approx(losses[0][-1])
    third = run("c", *model, "start_from=b/model", "privacy.target_epsilon=3")
    assert (2.97 < third["epsilon"] <= 3, third["steps"], len(third["runs"])) == (True, 9, 3)
    assert SAME_SEED not in third["notes"]
    assert main(["epsilon", str(tmp_path / "c")]) == 0


@pytest.mark.slow
def test_a_start_that_does_not_fit_is_refused(run):
    run("a")
    for message, *overrides in [
        ("leave no room", "privacy.target_epsilon=1"),
        ("leave no room", "privacy.max_epsilon=1"),
        ("differs from this model", "model.width=16"),
        (
            "another unit",
            "data.user_column=text",
            "data.max_records_per_user=1",
            "train.batch_size=2",
        ),
        ("holds no finished run", "start_from=elsewhere"),
    ]:
        with pytest.raises(RankFailed, match=message):
            run("b", "start_from=a", *overrides)


@pytest.mark.slow
def test_a_runs_model_that_is_named_as_the_base_counts_on_the_same_data(run, tmp_path):
    save_pretrained("llama", tmp_path / "base")
    run("a", "model.name=base")
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "copy.jsonl")
    assert run("b", "model.name=a/model", "data.path=copy.jsonl")["steps"] == 6
    write_rows(tmp_path / "other.jsonl", ROWS[:1] * 50)
    other = run("c", "model.name=a/model", "data.path=other.jsonl")
    assert (other["steps"], "use start_from" in other["notes"][-1]) == (3, True)
    assert other["notes"][-1] in run("d", "model.name=base", "start_from=c")["notes"]


@pytest.mark.slow
def test_runs_share_a_target_in_one_account_and_each_counts_once(run, tmp_path):
    shared = "privacy.account=account.json", "privacy.target_epsilon=3", "privacy.runs=2"
    first, second = run("a", *shared), run("b", *shared)
    assert first["epsilon"] == by_opacus((first["noise_multiplier"], 0.25, 3))
    assert second["epsilon"] == by_opacus((first["noise_multiplier"], 0.25, 6)) == 3
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in "ab"]
    assert not torch.allclose(*(own["head.weight"] for own in weights), atol=1e-3)  # one seed
    with pytest.raises(RankFailed, match="leave no room"):
        run("c", *shared)
    assert run("d", "start_from=a")["steps"] == 9  # with b, which may have led to choosing a
    limited = run("e", shared[0], "start_from=a", "train.steps=50", "privacy.max_epsilon=3.5")
    history = (first["noise_multiplier"], 0.25, 6), (2, 0.25, limited["steps"] - 6)
    assert 3.3 < limited["epsilon"] <= 3.5
    assert limited["epsilon"] == by_opacus(*history)
    assert json.loads((tmp_path / "account.json").read_text())["steps"] == limited["steps"]


def failing(*arguments):
    def step(job, *given):
        return own(job, *given) if job.done < 2 else 1 / 0

    own = train.Job.step
    with mock.patch.object(train.Job, "step", step):
        run_job(*arguments)


@pytest.mark.slow
def test_a_run_that_fails_pays_for_its_steps_and_keeps_the_rest_if_it_can_resume(run, tmp_path):
    def steps():
        runs = json.loads((tmp_path / "account.json").read_text())["runs"]
        return [own["steps"] for own in runs.values()]

    given = "privacy.account=account.json", "train.steps=4"
    for more, expected in ([], [2]), (["checkpoint.every=1"], [2, 4]):
        with pytest.raises(RankFailed, match="ZeroDivisionError"):
            run("a", *given, *more, job=failing)
        assert steps() == expected
    assert run("a", *given)["steps"] == 6
    assert steps() == [2, 4]


def test_a_run_that_has_only_begun_counts_in_full_and_a_damaged_account_is_named(tmp_path):
    account = tmp_path / "account.json"
    config = load_config("quickstart", [f"privacy.account={account}", "privacy.accountant=rdp"])
    (output := OutputDir(tmp_path / "a", config, "")).claim()
    Spending(config, 1000, None).begin(output, 60)
    with pytest.raises(JobError, match=r"leave no room.*privacy\.runs"):
        Spending(config, 1000, None).preview(60)
    account.write_text(json.dumps(json.loads(account.read_text()) | {"runs": {}}))
    with pytest.raises(JobError, match="not those of its runs"):
        Spending(config, 1000, None).preview(60)


def begun(folder, name, *overrides):
    given = [f"privacy.account={folder / 'account.json'}", "privacy.noise_multiplier=2", "seed=0"]
    config = load_config("quickstart", [*given, "privacy.accountant=rdp", *overrides])
    (output := OutputDir(folder / name, config, "")).claim()
    spending = Spending(config, 1000, None)
    return config, spending, spending.begin(output, 5)


def test_runs_with_bands_each_enter_whole_cycles(tmp_path):
    given = ["privacy.bands=4", "privacy.runs=3", "privacy.target_epsilon=3"]
    given.append("privacy.noise_multiplier=null")
    sigma, *later = (begun(tmp_path, name, *given)[2].noise_multiplier for name in "abc")
    assert later == pytest.approx([sigma, sigma], rel=0.01)
    found = json.loads((tmp_path / "account.json").read_text())["epsilon"]
    assert found == by_opacus((sigma, 4 * 0.096, 3 * 2)) == 3  # 5 steps begin 2 cycles


def test_no_two_runs_of_an_account_share_their_noise(tmp_path):
    config, spending, first = begun(tmp_path, "a")
    second = begun(tmp_path, "b")[2]
    spending.end(first, {"steps": 0})  # so the third has as many steps before it as the second
    plans = first, second, begun(tmp_path, "c")[2], RunPlan("alone", 5)
    with mock.patch.object(train, "PrivacyEngine", dict):
        assert len({train._engine(config, plan)["seed"] for plan in plans}) == 4
    assert SAME_SEED not in json.loads((tmp_path / "account.json").read_text())["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("origin", [[], ["start_from=first"]])
def test_seeded_runs_that_were_made_apart_are_not_joined_in_silence(run, tmp_path, capsys, origin):
    account = "privacy.account=account.json"
    run("first", "seed=null")
    run("a", *origin)
    run("b", *origin, "train.learning_rate=0.01")
    run("unseeded", "seed=null")
    for name in "a", "unseeded":
        assert SAME_SEED not in run(f"{name}2", f"start_from={name}", account)["notes"]
    assert SAME_SEED in run("b2", "start_from=b", account)["notes"]
    assert SAME_SEED in (tmp_path / "b2/model/README.md").read_text()
    assert main(["epsilon", str(tmp_path / "account.json")]) == 0
    assert SAME_SEED in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_does_not_resume_without_the_runs_that_it_counts(run, tmp_path):
    run("a", "train.steps=1")
    given = "start_from=a", "checkpoint.every=1"
    for name, more in ("b", []), ("c", ["privacy.account=account.json"]):
        with pytest.raises(RankFailed, match="ZeroDivisionError"):
            run(name, *given, *more, job=failing)
    (tmp_path / "account.json").unlink()
    with pytest.raises(RankFailed, match="does not hold this run"):
        run("c", *given, *more)
    shutil.rmtree(tmp_path / "a")
    run("a", "train.steps=1", "privacy.noise_multiplier=9")
    assert run("b", *given)["steps"] == 5  # with the run that it began from, and the new one
