"""A save is atomic, and a load is whole or changes nothing."""

import contextlib
import dataclasses
import errno
import json
import os
import resource
import shutil
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_dp import CheckpointError, torch_compat
from fsdp_dp.checkpoint import contents, group
from fsdp_dp.parallel import arrival
from tests.support.pool import TIMEOUT
from tests.support.runs import Run, assert_same


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    Run().train_to(3).save(path)
    return path


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def refusal(path, strategy="single"):
    """Return why the load fails, once it is known to have changed nothing."""
    run = Run(strategy, weights_seed=1)
    with pytest.raises(CheckpointError) as error:
        run.load(path)
    assert_same(run.train_to(2).outcome(), Run(strategy, weights_seed=1).train_to(2).outcome())
    return str(error.value)


@pytest.mark.parametrize("damage", [flip, cut, os.remove])
@pytest.mark.parametrize("name", ["checkpoint.json", "objects.pt", ".metadata", "__0_0.distcp"])
def test_damage_is_named(saved, tmp_path, damage, name):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.rglob(name)))
    assert name in refusal(tmp_path)


@pytest.mark.slow
def test_damage_that_one_rank_finds_stops_all(pool, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    flip(next(tmp_path.rglob("*.distcp")))
    assert all("distcp is not as it was" in e for e in pool.run(2, refusal, tmp_path, "fsdp"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "version 3; upgrade"),
        (lambda manifest: manifest["account"].update(history=[]), "is not as it was saved"),
    ],
)
def test_an_edited_manifest_is_refused(saved, tmp_path, edit, message):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    edit(manifest := json.loads((tmp_path / "checkpoint.json").read_text()))
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    assert message in refusal(tmp_path)


def test_other_objects_are_refused(saved):
    run = Run()
    for other, message in [
        ({"module": nn.Linear(1, 1), "optimizer": None}, "of another model"),
        ({"optimizer": torch.optim.SGD(run.model.parameters())}, "not those of this SGD"),
        ({"schedulers": [run.schedule] * 2}, "holds the schedulers"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            run.engine.load_checkpoint(saved, **run.parts() | other)
    assert_same(run.outcome(), Run().outcome())


def test_a_scheduler_that_rejects_its_state_changes_nothing(tmp_path):
    def chain(run, length):
        parts = [torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 1) for _ in range(length)]
        return run.parts() | {"schedulers": torch.optim.lr_scheduler.ChainedScheduler(parts)}

    first, second = Run().train_to(1), Run()
    first.engine.save_checkpoint(tmp_path, **chain(first, 2))
    with pytest.raises(CheckpointError, match="does not take the state"):
        second.engine.load_checkpoint(tmp_path, **chain(second, 1))
    assert_same(second.outcome(), Run().outcome())


def test_a_scaler_that_rejects_its_state_changes_nothing(tmp_path):
    first, second = Run().train_to(1), Run()
    first.engine.save_checkpoint(tmp_path, **first.parts() | {"scaler": None})
    parts = second.parts() | {"scaler": torch.amp.GradScaler("cpu")}
    with pytest.raises(CheckpointError, match="GradScaler does not take the state"):
        second.engine.load_checkpoint(tmp_path, **parts)
    assert_same(second.outcome(), Run().outcome())


def save_side_by_side(path):
    run = Run()  # of one process, on every rank
    for _ in range(8):
        dist.barrier()
        assert run.save(path).load(path).step == 0


def test_two_processes_that_save_to_one_path_take_turns(pool, tmp_path):
    pool.run(2, save_side_by_side, tmp_path)


@contextlib.contextmanager
def clock(on_tick=lambda now: None):
    """Have each of the checkpoint group's pauses take a pretended ten seconds."""
    now = [0]

    def sleep(_):
        now[0] += 10
        on_tick(now[0])

    with mock.patch.object(arrival, "time", mock.Mock(sleep=sleep, monotonic=lambda: now[0])):
        yield now


def save_on_the_first_rank(path):
    run = Run("ddp")
    if dist.get_rank() == 0:
        with (
            clock() as now,
            pytest.warns(UserWarning, match="not under `if rank == 0`"),
            pytest.raises(CheckpointError, match="call it on all ranks"),
        ):
            run.save(path)
        assert abs(now[0] - TIMEOUT) <= 10


def test_a_save_by_one_rank_is_an_error_and_no_hang(pool, tmp_path):
    pool.run(2, save_on_the_first_rank, tmp_path)


def save_late(path):
    run, store = Run("ddp"), torch_compat.store_of(None)

    def let_the_other_come(now):
        if now == TIMEOUT - 20:
            store.set(str(path), "go")
            while not store.add(arrival._ARRIVED, 0):
                time.sleep(0.01)

    if dist.get_rank():
        store.wait([str(path)])
    with clock(let_the_other_come):
        run.save(path)
    return run.load(path).step


def test_a_late_rank_is_waited_for_as_long_as_the_group_allows(pool, tmp_path):
    assert pool.run(2, save_late, tmp_path) == [0, 0]


def current_devices_of_object_collectives(path):
    run, own, current, seen = Run("ddp"), torch.device("cuda", 3 + dist.get_rank()), [None], {}

    @contextlib.contextmanager
    def as_current(device):
        current.append(device)
        yield
        current.pop()

    def watched(name, call):
        return lambda *args, **kwargs: (
            seen.setdefault(name, set()).add(current[-1]) or call(*args, **kwargs)
        )

    def on_the_gpu(ranks):
        return group.CheckpointGroup(dataclasses.replace(ranks, device=own))

    calls = {name: watched(name, getattr(dist, name)) for name in dir(dist) if "_object" in name}
    with (
        mock.patch.multiple(dist, **calls),
        mock.patch.object(torch.cuda, "device", as_current),
        mock.patch.object(contents, "CheckpointGroup", on_the_gpu),
    ):
        run.save(path).load(path)
    assert {"all_gather_object", "gather_object"} <= seen.keys()  # ours and torch's
    assert set.union(*seen.values()) == {own}


def test_objects_are_sent_from_the_models_device(pool, tmp_path):
    pool.run(2, current_devices_of_object_collectives, tmp_path)


def test_a_kill_at_any_call_leaves_the_old_checkpoint_or_the_new(saved, tmp_path):
    """The folder is copied at every call into the file system, as a kill there would leave it."""
    live, run, seen = tmp_path / "live", Run().train_to(5), []
    shutil.copytree(saved, live)
    calls = {"open", "write", "fsync", "replace", "rename", "unlink", "rmdir", "mkdir", "close"}

    def watch(frame, event, called):
        if event == "c_return" and called.__name__ in calls:
            sizes = {path: path.stat().st_size for path in live.rglob("*")}
            if sizes not in seen:
                seen.append(sizes)
                shutil.copytree(live, tmp_path / f"kill-{len(seen):04}")

    sys.setprofile(watch)
    try:
        run.save(live)
    finally:
        sys.setprofile(None)
    expected = {3: Run().train_to(3).outcome(), 5: run.outcome()}
    steps = []
    for left in sorted(tmp_path.glob("kill-*")):
        loaded = Run(weights_seed=1).load(left)
        assert_same(loaded.outcome(), expected[loaded.step])
        steps.append(loaded.step)
        run.save(left)
        assert len(list(left.iterdir())) == 2  # the next save clears up
    assert steps == sorted(steps)
    assert steps.count(3) > 5
    assert steps.count(5) > 3


def save_to_a_full_disk(path, full, room):
    run = Run("fsdp").train_to(2).save(path).train_to(3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() in full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    # The pool's ranks meet through a file, which has to be out of reach of them all or of none.
    meeting = (
        contextlib.nullcontext()
        if len(full) == 2
        else mock.patch.object(group.CheckpointGroup, "assemble")
    )
    try:
        with meeting, pytest.raises(CheckpointError, match="Any earlier one there is intact"):
            run.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    return Run("fsdp").load(path).step, run.train_to(4).step


@pytest.mark.parametrize(("full", "room"), [([0, 1], 0), ([0], 3000), ([1], 0), ([1], 3000)])
def test_a_full_disk_leaves_the_last_checkpoint(pool, tmp_path, full, room):
    assert pool.run(2, save_to_a_full_disk, tmp_path, full, room) == [(2, 4)] * 2
    assert len(list(tmp_path.iterdir())) == 2


def test_a_disk_that_fills_at_the_last_moment(saved, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(type(tmp_path), "write_text", full)
    with pytest.raises(CheckpointError, match="No space left"):
        Run().train_to(5).save(tmp_path)
    assert Run().load(tmp_path).step == 3
