"""Enters the results of operations on batch-independent tensors in `Provenance`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.operations import COPIES, FILLED_UNSEEN, VIEWS
from fsdp_dp.clipping.forward.provenance import Provenance, Source, ViewLayout
from fsdp_dp.trees import tensors_in


def run_and_trace(
    provenance: Provenance,
    func: Any,
    args: Any,
    kwargs: Any,
    operands: Sequence[Tensor],
    sources: tuple[Source, ...],
) -> Any:
    """Run an operation as it is, and trace its results to `sources`."""
    # The first operand with a gradient is all that a view or a copy reads, bar an index.
    origin = provenance.of(operands[0])
    if not sources and not (func in VIEWS and origin and origin.view):
        return func(*args, **kwargs)
    with torch_compat.saved_tensors_kept():  # tracing back must not set off a recomputation
        result = func(*args, **kwargs)
    for tensor in tensors_in(result):
        if not tensor.requires_grad or provenance.of(tensor):
            continue
        view = origin and origin.view and _view_of(tensor, func, operands[0], origin.view)
        if origin and view:
            provenance.add(tensor, origin.sources, view)
        elif sources:
            provenance.add(tensor, sources)
    return result


def mark_batch_independent(
    provenance: Provenance, func: Any, result: Any, operands: Sequence[Tensor]
) -> None:
    """Enter the results of an operation whose `operands` are all batch-independent."""
    for tensor in tensors_in(result):
        unseen = func in FILLED_UNSEEN and not operands and tensor.dim()
        if not unseen and provenance.of(tensor) is None:
            provenance.add(tensor)


def _view_of(result: Tensor, func: Any, operand: Tensor, view: ViewLayout) -> ViewLayout | None:
    """Return where `result` lies in the source in which `operand` lies at `view`, if it does."""
    if func in COPIES:
        return view
    if func not in VIEWS or isinstance(result, DTensor) or result.layout != torch.strided:
        return None
    if result.untyped_storage() is not operand.untyped_storage():
        return None
    if not view.has_strides(operand.stride(), operand.shape):  # a copy laid out anew
        return None
    shift = int(result.storage_offset() - operand.storage_offset())
    return ViewLayout(view.start + shift, result.stride())
