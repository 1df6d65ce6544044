"""Has spectral norm's power iteration run once for each update, not for each forward.

Its vectors depend on the weights alone, but the number of forwards depends on the size of a draw
that is split, and on the engine's replays. So each forward iterates on copies of the vectors. It
computes what an ordinary forward would, and all forwards of a step compute the same. The
copies take the dtype in which the weight is computed, as FSDP2 casts no buffer.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.hooks import RemovableHandle

from fsdp_dp import torch_compat
from fsdp_dp.parallel.gather import whole


class SpectralNorms:
    """Hooks both of torch's spectral norms. `as_hook` makes a hook that is inert in copies."""

    def __init__(self, model: nn.Module, as_hook: Callable[[Callable[..., None]], Any]) -> None:
        self._model, self._as_hook = model, as_hook
        self.active = True  # False while the model is ordinary
        self._chains: list[Any] = []  # the parametrizations of one tensor each
        self._layers: list[tuple[nn.Module, SpectralNorm]] = []  # that have the older kind
        self._vectors: dict[nn.Module, list[str]] = {}  # their names
        self._kept: dict[nn.Module, dict[str, Any]] = {}  # while copies stand in for them
        self._handles: list[RemovableHandle] = []
        self.follow_modules()

    def follow_modules(self) -> None:
        self.detach()
        self._chains, self._layers, self._vectors = [], [], {}
        swap, restore = self._as_hook(self._swap_in_copies), self._as_hook(self._restore)
        for module in self._model.modules():
            if isinstance(module, ParametrizationList):
                if any(map(_iterates, module)):
                    self._chains.append(module)
            elif _iterates(module):
                self._vectors[module] = list(torch_compat.own_buffers(module))
                self._handles.append(module.register_forward_pre_hook(swap))
                self._handles.append(module.register_forward_hook(restore, always_call=True))
            elif norms := _older_norms(module):
                self._layers += [(module, norm) for norm in norms]
                self._vectors[module] = [f"{norm.name}_{end}" for norm in norms for end in "uv"]
                # FSDP2's own pre-hook gathers and casts the weight before these.
                self._handles.append(torch_compat.register_pre_hook_before(module, swap, norms[0]))
                self._handles.append(module.register_forward_pre_hook(restore))

    def detach(self) -> None:
        self._restore_all()
        while self._handles:
            self._handles.pop().remove()

    def advance(self) -> None:
        """Move the vectors as one forward in the present mode does. All ranks call this.

        Call it before the weights are updated. It reads nothing else, so it does not matter which
        layers the step's examples went through.
        """
        if not self._vectors:
            return
        self._restore_all()
        self.active = False
        try:
            with torch.no_grad():
                for chain in self._chains:
                    _run_chain(chain)
                for layer, norm in self._layers:
                    _run_older(layer, norm)
        finally:
            self.active = True

    def _swap_in_copies(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._restore(module)  # after a forward that was interrupted
        buffers: dict[str, Any] = torch_compat.own_buffers(module)
        for name in filter(buffers.__contains__, self._vectors[module]):
            stem = name.rpartition("_")[0]  # the older kind has weight_u beside weight_orig
            dtype = (getattr(module, f"{stem}_orig") if stem else args[0]).dtype
            if (self.active and module.training) or buffers[name].dtype != dtype:
                self._kept.setdefault(module, {})[name] = buffers[name]
                buffers[name] = buffers[name].to(dtype, copy=True)

    def _restore(self, module: nn.Module, *_: Any) -> None:
        buffers: dict[str, Any] = torch_compat.own_buffers(module)
        for name, vector in self._kept.pop(module, {}).items():
            if module.training and not self.active:
                vector.copy_(buffers[name])
            buffers[name] = vector

    def _restore_all(self) -> None:
        for module in list(self._kept):
            self._restore(module)


def _iterates(module: nn.Module) -> bool:
    return torch_compat.is_spectral_norm(module) and bool(torch_compat.own_buffers(module))


def _older_norms(module: nn.Module) -> list[SpectralNorm]:
    hooks = torch_compat.forward_pre_hooks(module).values()
    return [hook for hook in hooks if isinstance(hook, SpectralNorm)]


def _run_chain(chain: Any) -> None:
    """Compute a parametrized tensor from its whole originals, as far as its last spectral norm."""
    names = ["original"] if chain.is_tensor else [f"original{i}" for i in range(chain.ntensors)]
    if not all(hasattr(chain, name) for name in names):  # the parametrization was removed
        return
    values: list[Tensor] = [whole(getattr(chain, name)) for name in names]
    last = max(index for index, link in enumerate(chain) if _iterates(link))
    for link in list(chain)[: last + 1]:
        values = [link(*values)]


def _run_older(layer: nn.Module, norm: SpectralNorm) -> None:
    if layer.training and norm in _older_norms(layer):
        names = (f"{norm.name}_{end}" for end in ("orig", "u", "v"))
        gathered: Any = types.SimpleNamespace(**{n: whole(getattr(layer, n)) for n in names})
        norm.compute_weight(gathered, do_power_iteration=True)
