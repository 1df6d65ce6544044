"""A failed job names the failure that the others followed from."""

import json
import os
import signal

import pytest
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from fsdp_dp.job import launcher, rank
from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, Stopped, is_lost_contact, sentence
from tests.support.commands import SMALL, TRAIN, finish, start

FAILING = """
import os, signal, time, torch

class Model(torch.nn.Embedding):
    def forward(self, input_ids):
        if os.environ["RANK"] == "1":
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as in a collective of NCCL's
        time.sleep(600)

def build():
    return Model(512, 512)
"""


@pytest.mark.slow
def test_one_ranks_error_shows_though_another_is_stuck(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(FAILING)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = ["model.name=failing:build", "parallel.strategy=ddp", "precision=fp32", "nproc=2"]
    status, output = finish(start([*TRAIN, *SMALL, *settings], tmp_path))
    assert (status, output.count("fsdp-dp: ")) == (2, 1)
    assert "memory ran out on rank 1 (Tried to allocate 2 GiB); lower train.max_phys" in output


def watch(notice):
    os.environ[REPORTED_BY_LAUNCHER] = str(notice)
    rank._watch(os.getppid())


def test_a_rank_ends_itself_once_another_has_failed(pool, tmp_path):
    (tmp_path / "notice").write_text("out of memory")
    assert pool.alone(watch, tmp_path / "notice") == 128 + signal.SIGTERM


KILLED, ABORTED, TERMINATED = -signal.SIGKILL, -signal.SIGABRT, -signal.SIGTERM


@pytest.mark.parametrize(
    ("ends", "expected"),  # (rank, second, exit code or report), in the order in which they end
    [
        ([(1, 0, "own"), (0, 0, TERMINATED)], "own"),
        ([(1, 0, "own"), (0, 0, 143)], "own"),
        ([(1, 0, "own"), (0, 30, KILLED)], "own"),
        ([(1, 0, "own"), (0, 1, ABORTED)], "own"),
        ([(0, 0, "lost"), (1, 1, "own")], "own"),
        ([(1, 0, "lost"), (0, 30, KILLED)], "lost"),
        ([(1, 0, KILLED), (0, 30, KILLED)], "rank 1 was ended by SIGKILL; if memory ran out"),
        ([(0, 0, "lost"), (1, 4, KILLED)], "rank 1 was ended by SIGKILL; if memory ran out"),
        ([(1, 0, -signal.SIGSEGV), (0, 30, KILLED)], "rank 1 was ended by SIGSEGV"),
        ([(1, 0, 7), (0, 0, "lost"), (2, 30, KILLED)], "rank 1 ended with status 7"),
        ([(1, 0, TERMINATED), (0, 30, KILLED)], "rank 1 was ended by SIGTERM"),
        ([(0, 0, 143), (1, 0, TERMINATED)], Stopped),
    ],
)
def test_the_first_cause_is_chosen(ends, expected, tmp_path):
    failures = {}
    for number, second, end in ends:
        file, reported = tmp_path / f"{number}.json", isinstance(end, str)
        if reported:
            report = {"message": end, "time": second, "lost_contact": end == "lost"}
            file.write_text(json.dumps(report))
        failures[number] = ProcessFailure(number, 0, 2 if reported else end, str(file))
        failures[number].timestamp = second
    cause = launcher._cause(failures)
    assert isinstance(cause, Stopped) if expected is Stopped else str(cause).startswith(expected)


@pytest.mark.parametrize(
    ("rest", "shown", "lost"),
    [
        (
            "ncclInvalidUsage: Invalid usage.\nLast error:\nDuplicate GPU detected : rank 1",
            "(ncclInvalidUsage: Duplicate GPU detected : rank 1)",
            False,
        ),
        (
            "ncclSystemError: A call failed.\nLast error:\nNo room in /dev/shm\n"
            "Exception raised from create at Utils.cpp:94\nframe #0: c10::Error",
            "(ncclSystemError: No room in /dev/shm)",
            False,
        ),
        (
            "ncclRemoteError: A peer exited.\nLast error:\n",
            "(ncclRemoteError: A peer exited.)",
            True,
        ),
    ],
)
def test_nccls_own_cause_is_shown(rest, shown, lost):
    error = dist.DistBackendError(f"NCCL error in: Utils.cpp:94, NCCL version 2.28.9\n{rest}")
    assert shown in sentence(error)
    assert is_lost_contact(error) == ("another rank was lost" in sentence(error)) == lost
