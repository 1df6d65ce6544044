"""A signal stops all ranks between two micro-batches, and the job resumes as if it had not."""

import gc
import json
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from fsdp_dp.job import rank
from fsdp_dp.job.errors import Stopped
from fsdp_dp.job.model.build import Model
from tests.support.jobs import metrics, run_job

JOB = ["quickstart", f"model.name={__name__}:with_dropout", "data.path=notes.txt", "train.steps=5"]
JOB += ["train.max_physical_batch_size=3", "data.eval_fraction=0.3"]


def with_dropout():
    return nn.Sequential(nn.Embedding(300, 8), nn.Dropout(0.5), nn.Linear(8, 300))


def run_until(folder, signalled, *overrides):
    """Signal the last rank in a forward, given as (step, whether it trains, which of those).

    Return how many forwards followed, and the exit status.
    """
    logits, forwards = Model.logits, []

    def counted(model, *args):
        if (folder / "out/metrics.jsonl").exists():
            dist.barrier()  # rank 0 has logged the step before
            step = len(metrics(folder / "out", "train_loss"))
            forwards.append((step, torch.is_grad_enabled()))
            now = (*forwards[-1], forwards.count(forwards[-1]))
            if now == signalled:
                forwards.append("signal")
                if dist.get_rank() == dist.get_world_size() - 1:
                    os.kill(os.getpid(), signal.SIGTERM)
        return logits(model, *args)

    with (
        mock.patch.object(Model, "logits", counted),
        mock.patch.object(rank, "_MOST_SKIPPED", 0),
        pytest.raises(Stopped) as stop,
    ):
        run_job(folder, *JOB, *overrides)
    status = stop.value.status
    del stop
    gc.collect()  # the job locks its folder for as long as it is alive
    return forwards[::-1].index("signal"), status


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_seeded_job_that_stops_inside_its_steps_gives_the_same_model(pool, tmp_path, strategy):
    (tmp_path / "notes.txt").write_text("".join(f"note {n * n}\n" for n in range(70)))
    option = f"parallel.strategy={strategy}"
    pool.run(2, run_job, tmp_path, *JOB, option, "output_dir=whole")
    # In the first step, inside an epoch of two steps, at an epoch's start, in the last evaluation.
    for signalled in [(0, True, 2), (1, True, 2), (2, True, 1), (5, False, 2)]:
        assert pool.run(2, run_until, tmp_path, signalled, option) == [(0, 143)] * 2
        if step := signalled[0]:
            account = json.loads((tmp_path / "out/checkpoint/checkpoint.json").read_text())[
                "account"
            ]
            assert sum(account["steps_by_engine"].values()) == account["draws"] == step
    pool.run(2, run_job, tmp_path, *JOB, option)
    whole, resumed = tmp_path / "whole", tmp_path / "out"
    assert (resumed / "privacy.json").read_text() == (whole / "privacy.json").read_text()
    for name in ("train_loss", "eval_loss"):
        assert metrics(resumed, name) == metrics(whole, name)
    weights = (load_file(folder / "model/model.safetensors") for folder in (resumed, whole))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def exchanges_in_40_polls(seconds):
    now, exchange = [0.0], mock.Mock(wraps=rank.sum_on_hosts)
    with mock.patch.multiple(
        rank, time=mock.Mock(monotonic=lambda: now[0]), signal=mock.Mock(), sum_on_hosts=exchange
    ):
        stop = rank.StopRequest()
        for _ in range(40):
            now[0] += seconds[dist.get_rank()]
            stop.poll()
    return exchange.call_count


@pytest.mark.parametrize(("seconds", "exchanges"), [((2, 3), 40), ((0.1, 0.5), 10), ((0, 0), 3)])
def test_ranks_of_unequal_pace_poll_together_about_once_a_second(pool, seconds, exchanges):
    assert pool.run(2, exchanges_in_40_polls, seconds) == [exchanges] * 2
