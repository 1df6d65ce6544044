"""The record of one forward, and the way to it from a loss."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.backward.seed import GradientSeed
from fsdp_dp.clipping.forward.batch import BatchShape
from fsdp_dp.clipping.forward.interceptor import Intercepted
from fsdp_dp.clipping.forward.own_loss import OwnLoss
from fsdp_dp.clipping.forward.replay import Recording
from fsdp_dp.documents import Documents
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.graphs import walk
from fsdp_dp.identity import Identity
from fsdp_dp.parallel.lockstep import Chain

_SAMPLED = 8


@dataclass(eq=False)
class Call:
    """One forward of the model."""

    number: int
    examples: int
    batch_shape: BatchShape
    identity: Identity  # of its inputs
    intercepted: Intercepted
    recording: Recording
    chain: Chain
    dtypes: set[torch.dtype]  # in which its uses computed
    samples: dict[int, Tensor]  # of its outputs that need a gradient, by their index
    # The outputs that were split by example. See Note [A model's own loss].
    own_losses: dict[int, OwnLoss] = field(default_factory=dict)
    has_gaps: bool = False  # whether its documents could not be compared with themselves alone
    has_half_outputs: bool = False  # as the loss gets them
    loss_scale: float | None = None  # set by a scaler
    # Masks of the examples that are not finite at any loss scale.
    non_finite: list[Tensor] = field(default_factory=list)
    # By their index among the output's tensors. None once its backward has begun.
    outputs: dict[int, GradientSeed] | None = None
    used: list[int] = field(default_factory=list)  # the indices of those that the loss used

    @property
    def documents(self) -> Documents | None:
        """Its examples, if they are packed into one row."""
        return self.recording.documents if self.examples else None

    def release(self, keep_arguments: bool = False) -> None:
        """Let go of all that a loss which is kept would otherwise keep alive."""
        self.intercepted, self.chain = Intercepted([], [], [], 0, False), Chain()
        if not keep_arguments:
            self.recording.release()


OutputGradients = tuple[Call, tuple[Tensor | None, ...]]


def sample_of(output: Tensor) -> Tensor:
    """Return a copy of a few features of every row, by which to know `output` again."""
    values = output.detach()
    if values.layout != torch.strided or values.is_nested:
        return torch.zeros(1, dtype=values.dtype, device="cpu")
    return (values[..., :_SAMPLED] if values.dim() > 1 else values).clone()


def common_examples(calls: list[Call]) -> int:
    """Return the number of examples in each of the calls on which one loss depends."""
    if len(counts := {call.examples for call in calls}) > 1:
        raise UnsupportedModelError(
            f"one loss depends on calls of the model with {sorted(counts)} examples; give each "
            "call the same examples in the same order, or call backward once per call"
        )
    if any(call.documents != calls[0].documents for call in calls):
        raise UnsupportedModelError(
            "one loss depends on calls of the model that are not packed alike; give each call the "
            "same row, or call backward once per call"
        )
    return calls[0].examples


def second_backward() -> RuntimeError:
    return RuntimeError(
        "a second backward through one forward would count its examples twice; "
        "add the losses and call backward once"
    )


def trace_to_model(tensor: Tensor) -> Call | None:
    """Return a private model's call that `tensor` comes from, if there is one."""
    return next(filter(None, map(call_of, walk([tensor.grad_fn]))), None)


def documents_behind(tensor: Tensor) -> Documents | None:
    """Return the documents, if `tensor` comes from a private model's call on a packed row."""
    if not Documents.in_use:  # so that other programs' losses compile whole
        return None
    call = torch.compiler.disable(trace_to_model)(tensor)
    return call.recording.documents if call else None


def call_of(node: Any) -> Call | None:
    """Return the call of a private model whose boundary `node` is, if it is one."""
    call = getattr(node, "call", None)
    return call if isinstance(call, Call) else None
