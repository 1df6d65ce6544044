"""Worker processes that the multi-rank tests share."""

import datetime
import faulthandler
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests.support.pretend import install

TIMEOUT = int(os.environ.get("FSDP_DP_TEST_TIMEOUT", "180"))  # seconds


def configure_process():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # No library that a test uses reports to its makers.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False


def device():
    """Return this rank's device: a GPU wherever there is one for each rank.

    With FSDP_DP_SHARE_GPU=1, ranks that outnumber the GPUs share the first, over gloo.
    """
    if _pretends():
        return torch.device(install.NAME, 0)
    world = dist.get_world_size() if dist.is_initialized() else 1
    if torch.cuda.device_count() >= world or os.environ.get("FSDP_DP_SHARE_GPU") == "1":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _pretends():
    return hasattr(torch, install.NAME)


class RankFailed(Exception):
    pass


class Pool:
    """With the path of a `pretend_library`, its workers run on the pretend device."""

    def __init__(self, directory, pretend_library=None):
        self._pretend_library = pretend_library
        self._stores = (directory / f"store{n}" for n in itertools.count())
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tests.support.models", "tests.support.training"])
        self._workers = []
        self._group = None

    def run(self, world, function, *args, **kwargs):
        """Return what `function` returns on each of `world` ranks. A failure or a hang raises."""
        while len(self._workers) < world:
            ours, theirs = self._context.Pipe()
            settings = theirs, len(self._workers), self._pretend_library
            process = self._context.Process(target=_serve, args=settings)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if self._group is None or self._group[0] != world:
            self._group = (world, str(next(self._stores)))
        workers = self._workers[:world]
        try:
            for _, pipe in workers:
                pipe.send_bytes(pickle.dumps((self._group, function, args, kwargs)))
            return _collect(*zip(*workers, strict=True))
        except BaseException:
            self.close()
            raise

    def alone(self, function, *args):
        """Return the exit status of `function` in a new process that has torch loaded."""
        process = self._context.Process(target=function, args=args)
        process.start()
        process.join(TIMEOUT)
        process.kill()
        process.join()
        return process.exitcode

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._group = [], None


def _collect(processes, pipes):
    results, deadline = {}, time.monotonic() + TIMEOUT
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            raise TimeoutError(f"ranks {[pipes.index(pipe) for pipe in waiting]} hang")
        for pipe in ready:
            rank = pipes.index(pipe)
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(TIMEOUT)
                failure = f"it died with status {processes[rank].exitcode}; see its stderr"
            if failure:
                raise RankFailed(f"rank {rank}:\n{failure}")
    return [results[pipe] for pipe in pipes]


def _serve(pipe, rank, pretend_library):
    faulthandler.enable()
    configure_process()
    if pretend_library:
        install.install(pretend_library)
    warnings.filterwarnings("ignore", "This . holds only while the seed")
    joined = None
    while True:
        message = pipe.recv_bytes()
        try:
            group, function, args, kwargs = pickle.loads(message)
            if group != joined:
                _join(rank, *group)
                joined = group
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _join(rank, world, store):
    if dist.is_initialized():
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it would hand out equal meshes, whose groups are gone
    own_gpu = torch.cuda.device_count() >= world
    if torch.cuda.is_available():
        torch.cuda.set_device(rank if own_gpu else 0)
    back_end = "cpu:gloo,cuda:nccl" if own_gpu else "gloo"
    dist.init_process_group(
        install.BACK_END if _pretends() else back_end,
        init_method=f"file://{store}",
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
