"""Reads off the user's loader what one pass over it does, or refuses it."""

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from fsdp_dp import check
from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.privacy.accounting.history import Gaussian, rate_in_group, sampled
from fsdp_dp.privacy.sampling.users import Users


@dataclass(frozen=True, kw_only=True)
class Epochs:
    """What one pass over the user's loader does, as far as privacy is concerned."""

    users: Users | None = None  # if they are the unit, which the sizes below then count
    data_size: int
    batch_size: float  # over all ranks
    batches: int
    sample_rate: float | None  # None where the loader keeps its own batches, as the rest describe
    bands: int = 1  # the groups from which the draws come in turn. See Note [Bands].
    copies: int = 1  # how often the worst-placed example occurs in a pass, over all ranks
    copies_meet: bool = False  # whether those copies can fall into one batch
    order: object = None  # what must be equal on all ranks for `copies` to hold
    generators: list[torch.Generator] = field(default_factory=list)

    @property
    def signature(self) -> str:
        """Equal for loaders whose epochs hold the same batches. Checkpoints hold its hash."""
        sizes = self.data_size, float(self.batch_size), self.batches, self.sample_rate
        return repr((*sizes, self.copies, self.copies_meet, self.order))

    @property
    def rate_in_group(self) -> float:
        """The rate at which the sampler draws, and the accountant charges."""
        assert self.sample_rate is not None
        return rate_in_group(self.sample_rate, self.bands)

    @property
    def cost(self) -> int:
        """The worst-placed example's squared sensitivity over a pass, in units of the bound."""
        return self.copies**2 if self.copies_meet else self.copies

    def price(self, sigma: float, steps: int) -> Counter[Gaussian]:
        """Return what the ledger will charge for so many steps, one for each batch."""
        if self.sample_rate is None:
            return Counter({Gaussian(sigma, 1.0): self.cost * -(-steps // self.batches)})
        return sampled(sigma, self.sample_rate, steps, self.bands)


def read_loader(
    loader: DataLoader[Any],
    ranks: Ranks,
    poisson: bool,
    rate: float | None,
    ids: Any,
    cap: int | None,
) -> Epochs:
    """Describe the user's loader, or raise if its batches cannot be accounted for."""
    sampler = _checked_sampler(loader)
    batcher = cast(BatchSampler, loader.batch_sampler)
    size, batch_size = len(cast(Sized, loader.dataset)), batcher.batch_size
    if isinstance(sampler, DistributedSampler):
        _check_shares(sampler, ranks)
        batch_size *= ranks.size
    if size == 0 or (not poisson and len(batcher) == 0):
        raise ValueError(f"data_loader yields no batch from its {size} examples")
    if (ids is None) != (cap is None):
        raise ValueError("to protect people, give both user_ids and max_records_per_user")
    users = None if cap is None else Users(ids, cap, size)
    if check.flag("poisson_sampling", poisson):
        return _sampled(len(users) if users else size, batch_size, batcher.drop_last, rate, users)
    if users is not None:
        raise ValueError("user_ids needs Poisson sampling; drop poisson_sampling=False")
    if rate is not None:
        raise ValueError("sample_rate is for Poisson sampling; drop it, or poisson_sampling=False")
    copies, copies_meet = ranks.size, True
    order: object = type(sampler).__name__
    if isinstance(sampler, DistributedSampler):
        # It pads the last batch with the first examples of the pass.
        copies, copies_meet = math.ceil(sampler.total_size / size), len(batcher) == 1
        order = (sampler.shuffle, sampler.seed, sampler.drop_last)
    elif ranks.size > 1:
        warnings.warn(
            f"Each of the {ranks.size} ranks reads the whole loader, so every example counts "
            f"{ranks.size} times, in the gradient and in ε. Give the loader a DistributedSampler.",
            stacklevel=2,
        )
    return Epochs(
        data_size=size,
        batch_size=batch_size,
        batches=len(batcher),
        sample_rate=None,
        copies=copies,
        copies_meet=copies_meet,
        order=(order, selection(loader.dataset)),
        generators=[g for g in (loader.generator, getattr(sampler, "generator", None)) if g],
    )


def with_bands(epochs: Epochs, bands: int) -> Epochs:
    if (bands := check.count("bands", bands)) == 1:
        return epochs
    if epochs.sample_rate is None:
        raise ValueError("bands needs Poisson sampling; drop poisson_sampling=False")
    if bands * epochs.sample_rate > 1 + 1e-9:
        raise ValueError(
            f"each of {bands} groups would hold less than a batch; set bands to "
            f"{math.floor(1 / epochs.sample_rate + 1e-9)} at most, or lower the batch size"
        )
    return replace(epochs, bands=bands)


def refuse_stream(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "an IterableDataset cannot be sampled by index, and may repeat examples; "
            "use a data set with __len__ and __getitem__, and load it without streaming=True"
        )


def selection(dataset: Any) -> str:
    """Return a hash of the indices by which `Subset`s choose and order the data set's examples."""
    if isinstance(dataset, ConcatDataset):
        return repr([selection(part) for part in dataset.datasets])
    if not isinstance(dataset, Subset):
        return ""
    indices: Any = dataset.indices
    if not isinstance(indices, range):
        indices = indices.cpu().numpy() if torch.is_tensor(indices) else indices
        indices = hashlib.sha256(np.asarray(indices, dtype="<i8").tobytes()).hexdigest()
    return f"{indices} of {selection(dataset.dataset)}"


def _sampled(
    size: int, batch_size: float, drop_last: bool, rate: float | None, users: Users | None
) -> Epochs:
    if rate is not None:
        rate = check.rate("sample_rate", rate)
        batch_size, batches = rate * size, math.ceil((1 - 1e-12) / rate)
    elif batch_size > size:
        raise ValueError(
            f"the batch size over all ranks, {batch_size}, exceeds the {size} "
            f"{'people' if users else 'examples'} of the data set, so it gives no sampling rate; "
            "lower batch_size"
        )
    else:
        rate = batch_size / size
        batches = int(size // batch_size)
        if size % batch_size and not drop_last:
            batches += 1
    return Epochs(
        users=users, data_size=size, batch_size=batch_size, batches=batches, sample_rate=rate
    )


def _checked_sampler(loader: DataLoader[Any]) -> object:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, got {type(loader).__name__}")
    refuse_stream(loader.dataset)
    if type(loader.batch_sampler) is not BatchSampler:
        raise ValueError(
            "data_loader has a custom batch_sampler or no batch_size, so its batches cannot be "
            "accounted for; build it with batch_size="
        )
    sampler: Any = loader.batch_sampler.sampler
    size = len(cast(Sized, loader.dataset))
    if type(sampler) is DistributedSampler:
        each_once = len(cast(Sized, sampler.dataset)) == size
    else:
        plain = type(sampler) in (SequentialSampler, RandomSampler)
        plain = plain and not getattr(sampler, "replacement", False)
        each_once = plain and len(sampler) == len(sampler.data_source) == size
    if not each_once:
        raise ValueError(
            f"data_loader's {type(sampler).__name__} may favour, repeat or leave out examples, "
            "which ε does not account for; use shuffle= or a DistributedSampler over the whole "
            "data set, and torch.utils.data.Subset for a part of it"
        )
    return sampler


def _check_shares(sampler: DistributedSampler[Any], ranks: Ranks) -> None:
    # The ranks of a mesh need not be in the order of their global numbers.
    spans_world = dist.is_initialized() and dist.get_world_size() == ranks.size
    numberings = (ranks.index, dist.get_rank() if spans_world else ranks.index)
    if sampler.num_replicas != ranks.size or sampler.rank not in numberings:
        raise ValueError(
            f"the DistributedSampler is for rank {sampler.rank} of {sampler.num_replicas}, but "
            f"the model is on rank {ranks.index} of {ranks.size}; wrap the model in DPDDP or "
            "FSDP2Wrapper over the same ranks"
        )
