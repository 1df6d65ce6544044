"""One small rule per operation on trainable parameters. See Note [Vocabulary]."""

from fsdp_dp.clipping.rules import (
    broadcast,
    contraction,
    convolution,
    embedding,
    experts,
    head,
    linear,
    normalisation,
    recurrent,
)
from fsdp_dp.clipping.rules.registry import RULES

__all__ = [
    "RULES",
    "broadcast",
    "contraction",
    "convolution",
    "embedding",
    "experts",
    "head",
    "linear",
    "normalisation",
    "recurrent",
]
