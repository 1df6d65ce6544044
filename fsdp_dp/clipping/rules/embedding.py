"""Embeddings."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fsdp_dp.clipping.origins import Source
from fsdp_dp.clipping.parts import Lookups, Part
from fsdp_dp.clipping.rules.registry import Recorder, rule_for
from fsdp_dp.clipping.use import Parts, Use
from fsdp_dp.errors import UnsupportedModelError


@rule_for(F.embedding)
def embedding(capture: Recorder, op: Any, ids: Tensor, weight: Tensor, **options: Any) -> Any:
    name = capture.origins.parameter_name(weight)
    if name is None:
        return NotImplemented
    if options["scale_grad_by_freq"]:
        raise UnsupportedModelError(
            f"{name} has its gradient scaled by counts over the whole batch; "
            "set scale_grad_by_freq=False"
        )
    padding = None if options["padding_idx"] is None else options["padding_idx"] % len(weight)

    def lookups(gradient: Tensor, ids: Tensor) -> Lookups:
        ids = ids.reshape(len(ids), -1)
        rows = gradient.reshape(*ids.shape, gradient.shape[-1])
        if padding is not None:
            rows = rows.masked_fill((ids == padding)[..., None], 0)
        return Lookups(ids, rows)

    def emit(gradient: Tensor, ids: Tensor) -> Parts:
        yield name, lookups(gradient, ids)

    def shared_lookups(gradient: Tensor) -> Part:
        return lookups(gradient, ids.expand(len(gradient), *ids.shape))

    use = Use("embedding", (name,), ids.shape, emit)
    output = capture.tap(op(ids, weight.detach(), **options), use, ids)
    if ids in capture.batch_indices:
        return output
    # These may be positions that are looked up once and then broadcast over the batch.
    source = Source(name, get_gradient_edge(output), output.numel(), shared_lookups, is_lookup=True)
    capture.origins.add(output, source, same_values=True)
    return output
