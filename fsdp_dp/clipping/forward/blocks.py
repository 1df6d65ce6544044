"""What the engine does where a forward enters and leaves a sharded block."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.interceptor import Interceptor
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.lockstep import Chain, Lockstep
from fsdp_dp.trees import map_tensors, tensors_in


class Blocks:
    """Hooks each block before and after FSDP2 does.

    FSDP2 gathers and frees weights when a gradient passes a block's inputs and outputs, so a
    batch-independent tensor must never be traced back through those.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        interceptor: Interceptor,
        parameters: Parameters,
    ) -> None:
        self._provenance, self._parameters = interceptor.provenance, parameters
        blocks = [module for module in layout.gathering_modules if module is not model]
        self.lockstep = Lockstep(model, blocks, layout.ranks)
        self._show_gathers = torch_compat.hide_gathers(blocks, interceptor)
        self._arguments: list[Tensor] = []
        self._replaying = False
        self.active = True  # False while the model is ordinary
        self._hooks = []
        for block in blocks:
            self._hooks += [
                block.register_forward_pre_hook(
                    self._before_gather, with_kwargs=True, prepend=True
                ),
                block.register_forward_pre_hook(self._after_gather, with_kwargs=True),
                block.register_forward_hook(self._after_reshard),
            ]
        if blocks:
            for module in [model, *blocks]:
                self._hooks.append(module.register_forward_hook(self._before_reshard, prepend=True))

    def begin(self, replaying: bool) -> None:
        self._replaying = replaying
        self.lockstep.begin()

    def end(self) -> Chain:
        self._replaying = False
        return self.lockstep.end()

    def detach(self) -> None:
        self._show_gathers()
        for hook in self._hooks:
            hook.remove()

    @torch.compiler.disable
    def _before_gather(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.active:
            return
        with torch_compat.unwatched():
            arguments = tensors_in((args, kwargs))
            self.lockstep.enter(block, arguments)  # which may call other blocks first
            self._arguments = arguments

    @torch.compiler.disable
    def _after_gather(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.active:
            return
        arguments, self._arguments = self._arguments, []
        with torch_compat.unwatched():
            self._parameters.follow(block)
            if not any(map(self._provenance.trace, arguments)):
                return
            for before, after in zip(arguments, tensors_in((args, kwargs)), strict=False):
                # Other hooks may have changed the values, but FSDP2's only wraps them.
                if before is not after and before.shape == after.shape and before.is_set_to(after):
                    self._provenance.carry(before, after)

    @torch.compiler.disable
    def _before_reshard(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self.active:
            return None
        with torch_compat.unwatched():
            return self.lockstep.finish(module, output)

    @torch.compiler.disable
    def _after_reshard(self, block: nn.Module, args: Any, output: Any) -> Any:
        if not self.active:
            return None
        with torch_compat.unwatched():
            self.lockstep.tie(block, output)
            if self._replaying:  # FSDP2 takes a forward inside a backward for a recomputation
                cast(FSDPModule, block).reshard()
            return map_tensors(self._renewed, output) if torch.is_grad_enabled() else output

    def _renewed(self, tensor: Tensor) -> Tensor:
        trace = self._provenance.trace(tensor)
        if trace is None:
            return tensor
        fresh = tensor.view_as(tensor)
        if trace.is_view:
            self._provenance.carry(tensor, fresh)
        else:
            self._provenance.add(fresh)
        return fresh
