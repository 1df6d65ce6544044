"""Decides when a loader's collate function is tried, and in which process."""

import functools
import multiprocessing
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from fsdp_dp import torch_compat
from fsdp_dp.following import generators, isolation
from fsdp_dp.following.collate import trials
from fsdp_dp.following.collate.batch_maker import BatchMaker, fetches_batches
from fsdp_dp.following.collate.findings import Findings, Shapes, Widths
from fsdp_dp.following.tensor import paused
from fsdp_dp.following.trace import Origin

_SECONDS = 60  # for a study in a child, unless the loader's timeout is longer
_SHORTEST_EPOCH = 16  # steps. Shorter ones share a study
_MOST_WIDTHS = 8  # that get a study of their own

_Study = Callable[[BatchMaker], Findings]


class Collation:
    """A loader's data set and collate function.

    A study runs in a forked child, and so moves none of their state, however often it runs. Where
    that fails, as on a GPU's tensors, it runs on copies of the two.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._dataset, self._collate = loader, loader.dataset, loader.collate_fn
        self._is_plain = self._collate is default_collate and not fetches_batches(self._dataset)
        self._forks = isolation.CAN_FORK
        self._studies = 0
        self._in_new_epoch, self._next_epoch_step = False, 0
        self._widths: Widths = set()  # of the studied batches
        self._new_widths = 0
        self.findings = Findings()

    def begin_epoch(self) -> None:
        self._in_new_epoch = True

    def is_stale(self, origin: Origin, step: int) -> bool:
        """Tell whether the `findings` may not hold for this batch."""
        if self._is_plain:
            return False
        is_epochs_turn = self._in_new_epoch and step >= self._next_epoch_step
        return is_epochs_turn or self.findings.fault is not None or self._has_new_width(origin)

    def study(self, origin: Origin, step: int) -> None:
        """Renew the `findings`, on records of this batch and some others."""
        if self._is_plain:
            return
        if self._in_new_epoch:
            self._in_new_epoch, self._next_epoch_step = False, step + _SHORTEST_EPOCH
        self._new_widths += bool(self._widths) and self._has_new_width(origin)
        shapes = _shapes(origin)
        study = functools.partial(
            trials.study, indices=origin.indices, shapes=shapes, number=self._studies
        )
        try:
            with paused():
                known, found = self.findings, self._isolated(study)
            # Where widths are rounded up, these records may all have one, though others do not.
            forgets = not found.padded and not found.ragged and found.layouts == known.layouts
            self.findings = found._replace(padded=known.padded) if forgets else found
        except Exception as error:
            why = (
                "The engine could not check that the loader's collate_fn keeps the records apart, "
                f"and the privacy record says so. A trial raised {error!r}. Let it, and the data "
                "set's __getitems__, take any records in any number, in a forked process too."
            )
            self.findings = self.findings._replace(padded=(), unchecked=why)
        self._studies += self.findings.fault is None  # so that the same seeds find it again
        self._widths |= self.findings.widths(shapes, origin.size)
        if self._has_other_lists(origin):
            self.findings = self.findings._replace(has_gaps=True)

    def _has_new_width(self, origin: Origin) -> bool:
        findings = self.findings
        if findings.padded or findings.packed or findings.has_gaps:
            return False
        if self._new_widths >= _MOST_WIDTHS:
            return False
        is_known = findings.widths(_shapes(origin), origin.size) <= self._widths
        return not is_known or self._has_other_lists(origin)

    def _has_other_lists(self, origin: Origin) -> bool:
        return origin.size > 0 and not self.findings.fits(origin.size, len(origin.sources))

    def _isolated(self, study: _Study) -> Findings:
        if not self._forks:
            return self._on_copies(study)
        seconds = max(_SECONDS, int(self._loader.timeout))
        try:
            return isolation.in_child(functools.partial(self._as_a_worker, study), seconds)
        except OSError as error:
            if self._forks_workers():  # which would inherit any file that a trial opens here
                raise
            if isinstance(error, TimeoutError):  # not worth waiting for again
                self._forks = False
        findings = self._on_copies(study)
        self._forks = False  # as copies work, the fault was the fork's
        return findings

    def _as_a_worker(self, study: _Study) -> Findings:
        warnings.simplefilter("ignore")
        if self._loader.num_workers:
            torch.multiprocessing.set_sharing_strategy("file_descriptor")  # which needs no socket
            torch_compat.act_as_worker(self._dataset, self._loader.num_workers)
            if self._loader.worker_init_fn is not None:
                self._loader.worker_init_fn(0)
        return study(BatchMaker(self._dataset, self._collate))

    def _on_copies(self, study: _Study) -> Findings:
        maker = BatchMaker(*isolation.copies(self._dataset, self._collate))
        with generators.kept(maker.generators), warnings.catch_warnings(action="ignore"):
            return study(maker)

    def _forks_workers(self) -> bool:
        context = self._loader.multiprocessing_context or multiprocessing
        return self._loader.num_workers > 0 and context.get_start_method() == "fork"


def _shapes(origin: Origin) -> Shapes:
    nodes = filter(None, (source() for source in origin.sources))
    return {node.leaf: node.results[0].shape for node in nodes}
