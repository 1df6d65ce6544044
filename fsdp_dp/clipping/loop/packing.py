"""Finds the documents of the model's call, and refuses packing of any other kind.

See Note [Packed rows].
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.owners import Owners
from fsdp_dp.documents import Documents, find_documents
from fsdp_dp.following.tensor import Followed, plain
from fsdp_dp.following.trace import Kind, upstream
from fsdp_dp.privacy.sampling.batches import MicroBatch
from fsdp_dp.trees import tensors_in


def documents_in(arguments: Any, waiting: Iterable[MicroBatch]) -> Documents | None:
    """Return the documents, if the model is called on a row that the loader has yielded packed.

    Followed arguments name their batch. Others are read, which waits for the device.
    """
    tensors = tensors_in(arguments)
    origins = {o for t in tensors if type(t) is Followed for o in t.ref.node.origins}
    if origins:
        packed = [origin.documents for origin in origins if len(origins) == 1]
    else:
        packed = [batch.origin.documents for batch in waiting if batch.origin]
    if not any(packed):
        return None
    tensors = list(map(plain, tensors))
    shape = next((tensor.shape[:2] for tensor in tensors if tensor.dim() > 1), None)
    for documents in filter(None, packed):
        fits = shape == (1, documents.tokens)
        if fits and (origins or find_documents(tensors, documents.count) == documents):
            return documents
    return None


def check(call: Call, arguments: Any, owners: Owners, people: bool, thorough: bool) -> str | None:
    """Return a fault if the call's records are packed in a way that cannot be clipped.

    Only a `thorough` check, or one of rows that are not the records', reads the arguments.
    """
    origins = [origin for origin in owners.origins if origin.collation]
    if call.documents:
        reorders = any(origin.collation.findings.reorders for origin in origins)
        return faults.PACKED_OUT_OF_ORDER if people and reorders else None
    records, followed = sum(origin.size for origin in origins), owners.examples is not None
    if not records or not call.examples:
        return None
    if call.examples > 1 and not followed and _has_shared_rows(arguments, call.examples):
        return faults.PACKED_ROWS
    if (people and followed) or not (thorough or call.examples == 1 < records):
        return None
    if (positions := _positions_in(arguments)) is None:
        return None
    # Padding repeats a position. Only a document counts up from the first.
    first = positions.min()
    starts = ((positions[:, :-1] == first) & (positions[:, 1:] == first + 1)).sum(1)
    if starts.max() < 2:
        return None
    if not followed and call.examples > 1:
        return faults.PACKED_ROWS
    return faults.PACKED_EARLY.format(documents=int(starts.sum()), records=records)


def _has_shared_rows(arguments: Any, rows: int) -> bool:
    """Tell whether an argument has the rows of a tensor in which the records share theirs."""
    followed = [t.ref for t in tensors_in(arguments) if type(t) is Followed]
    shapes = [ref.node.results[ref.slot].shape for ref in followed]
    first = next((n for n, shape in enumerate(shapes) if len(shape) > 1), None)
    if first is None or shapes[first][0] != rows:
        return False
    return any(
        node.leaf in origin.collation.findings.shared_rows and len(node.values[0]) == rows
        for node in upstream([followed[first].node])
        if node.kind is Kind.SOURCE
        for origin in node.origins
    )


def _positions_in(arguments: Any) -> Tensor | None:
    args, kwargs = arguments
    for named in (kwargs, *args):
        positions = named.get("position_ids") if isinstance(named, Mapping) else None
        if isinstance(positions, Tensor) and positions.dtype in (torch.int32, torch.int64):
            positions = plain(positions)
            return positions if positions.dim() == 2 and positions.numel() else None
    return None
