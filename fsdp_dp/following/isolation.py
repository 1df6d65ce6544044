"""Runs the user's data set and collate function where the training process cannot feel it."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fsdp_dp.following import generators

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"  # the libraries of macOS do not survive it


def in_child(work: Callable[[], T], seconds: int) -> T:
    """Return what `work` returns in a forked process, which changes no object or open file here.

    A daemon process may call this too, which `multiprocessing` would refuse.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        with warnings.catch_warnings(action="ignore"):  # that other threads run
            child = os.fork()
        if not child:
            try:
                _detach(sender.fileno(), seconds)
                sender.send_bytes(_outcome(work))
            finally:
                os._exit(0)
        try:
            sender.close()
            if not receiver.poll(seconds):
                raise TimeoutError(f"no result after {seconds} s")
            result, error = pickle.loads(receiver.recv_bytes())
        except EOFError:
            raise ChildProcessError("the process ended with no result") from None
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if error:
        raise ChildProcessError(error)
    return result


def copies(*things: Any) -> tuple[Any, ...]:
    """Return deep copies that share the bulk of the data with the originals."""
    shared = filter(generators.is_data, generators.reachable(things))
    return copy.deepcopy(things, {id(data): data for data in shared})


def _outcome(work: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps((work(), None))
    except Exception as error:
        return pickle.dumps((None, repr(error)))


def _detach(keep: int, seconds: int) -> None:
    """Cut what a forked process shares with its parent, but for the descriptor to `keep`."""
    import resource  # which Windows lacks

    gc.freeze()  # the parent's garbage may own temporary files, or memory on a GPU
    torch.set_num_threads(1)  # OpenMP's threads are gone
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds + 1)  # in case the parent is killed
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nothing}:
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            _reopen(descriptor, nothing)


def _reopen(descriptor: int, nothing: int) -> None:
    """Give a file that is read an offset of its own. Lead sockets, pipes and logs to `nothing`."""
    kind, path = os.fstat(descriptor).st_mode, f"/proc/self/fd/{descriptor}"
    if stat.S_ISDIR(kind):
        return
    own = nothing
    try:
        is_read = descriptor > 2 and os.lstat(path).st_mode & stat.S_IRUSR
        if stat.S_ISREG(kind) and is_read:
            own = os.open(path, os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    finally:
        os.dup2(own, descriptor)
        if own != nothing:
            os.close(own)
