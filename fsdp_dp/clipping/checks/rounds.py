"""Splits the examples in half, in so many ways that every two are told apart."""

import itertools
import math

import torch
from torch import Tensor


def rounds_for(examples: int) -> int:
    """Return the fewest rounds in which each example can be kept by a different half of them."""
    return next(n for n in itertools.count(2) if math.comb(n, n // 2) >= examples)


def kept_examples(examples: int, rounds: int) -> Tensor:
    """Return (rounds, B), True where a round keeps an example. No column contains another."""
    halves = itertools.islice(itertools.combinations(range(rounds), rounds // 2), examples)
    kept = torch.zeros(rounds, examples, dtype=torch.bool, device="cpu")
    for example, half in enumerate(halves):
        kept[half, example] = True
    return kept


def codes_of(kept: Tensor) -> Tensor:
    """Return a number for each example, whose bit r is set if round r keeps it."""
    return (kept.long() << torch.arange(len(kept), device="cpu")[:, None]).sum(0)
