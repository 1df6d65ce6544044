"""Says which of the model's rows are clipped as one."""

from collections import Counter

import torch

from fsdp_dp.clipping.gradients.people import People
from fsdp_dp.clipping.gradients.rows import Rows
from fsdp_dp.clipping.loop.owners import Owners
from fsdp_dp.privacy.sampling.passes import NOBODY


def of_examples(owners: Owners, mean: bool, device: torch.device) -> People | None:
    """Join the rows of each example, unless it has one. A `mean` loss averages over them."""
    examples, layout = owners.examples, owners.layout
    if not examples or (layout and layout.rows == 1):
        return None
    numbers: dict[int, int] = {}
    keys = (~row if example == NOBODY else example for row, example in enumerate(examples))
    groups = [numbers.setdefault(key, len(numbers)) for key in keys]
    if len(numbers) == len(groups):
        return None
    counts = Counter(groups)
    divisors = [counts[group] if mean else 1 for group in range(len(numbers))]
    return People(groups, divisors, device, layout and Rows(0, layout.interleaved))


def of_people(
    sizes: tuple[int, ...], owners: Owners, mean: bool, device: torch.device
) -> People | None:
    """Join the rows of people who have so many examples each, and average over those."""
    if not sizes:
        return None
    people = [person for person, size in enumerate(sizes) for _ in range(size)]
    groups = people if owners.examples is None else [people[e] for e in owners.examples]
    counts = Counter(groups)
    return People(groups, [counts[p] if mean else size for p, size in enumerate(sizes)], device)
