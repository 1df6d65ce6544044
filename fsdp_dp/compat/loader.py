"""Opacus' DPDataLoader, which stands for a data set and a sampling rate."""

import copy
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

_SAMPLERS = ("UniformWithReplacementSampler", "DistributedUniformWithReplacementSampler")


def plain_loader(loader: Any, poisson: bool, rate: float | None) -> tuple[Any, float | None]:
    """Return an ordinary loader and the rate for one of Opacus', and any other with `rate`."""
    batcher: Any = getattr(loader, "batch_sampler", None)
    kind = type(batcher)
    if not kind.__module__.startswith("opacus.") or kind.__name__ not in _SAMPLERS:
        return loader, rate
    if poisson is False or rate not in (None, batcher.sample_rate):
        raise ValueError(
            f"Opacus' DPDataLoader draws at the rate {batcher.sample_rate:g}; drop sample_rate and "
            "poisson_sampling=False, or pass a plain DataLoader"
        )
    size = batcher.total_size if hasattr(batcher, "total_size") else batcher.num_samples
    if size != len(loader.dataset):
        raise ValueError(
            f"Opacus' sampler draws from {size} of the data set's {len(loader.dataset)} examples; "
            "give the loader a Subset of those that are to be trained on"
        )
    plain: DataLoader[Any] = copy.copy(loader)
    sampler = SequentialSampler(loader.dataset)
    vars(plain).update(
        sampler=sampler,
        batch_sampler=BatchSampler(sampler, 1, drop_last=False),
        # Opacus' wrapper keeps the first batch, as a pattern for empty ones.
        collate_fn=getattr(loader.collate_fn, "wrapped_collator_fn", None) or loader.collate_fn,
    )
    return plain, batcher.sample_rate
