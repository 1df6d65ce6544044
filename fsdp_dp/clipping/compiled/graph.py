"""The back end: one of Dynamo's graphs, rewritten and given to the user's own back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fsdp_dp import dynamo_compat
from fsdp_dp.clipping.compiled.marker import blank
from fsdp_dp.clipping.compiled.rewrite import CannotCompile, Rewritten, stepwise

_SHAPES_KEPT = 256


class CompiledGraph:
    """Serves all blocks of one kind, in any model: the parameters are among its arguments.

    Making one raises `CannotCompile` if the graph alone shows that it cannot run compiled.
    """

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any], backend: Any) -> None:
        tensors = [i for i, value in enumerate(arguments) if isinstance(value, Tensor)]
        self.trained = [i for i in tensors if _is_trained(arguments[i])]
        self.others = [i for i in tensors if i not in self.trained]
        if any(type(arguments[i]) is not nn.Parameter for i in self.trained):
            raise CannotCompile(
                "takes a parameter that is still sharded, or is of a class of its own"
            )
        rewritten = Rewritten(module, arguments)
        self.sites, self.prepare = rewritten.sites, rewritten.prepare
        self.stepwise, self._blanks = stepwise(module), rewritten.blanks
        inputs = list(arguments)
        with dynamo_compat.making_examples():
            for index in self.trained:
                like = arguments[index]
                layout = like.shape, like.stride()
                inputs[index] = torch.empty_strided(*layout, dtype=like.dtype, device=like.device)
            inputs += [blank(*each).requires_grad_() for each in self._blanks]
        try:
            self._run = dynamo_compat.compile_for_many_backwards(backend, rewritten.module, inputs)
        except dynamo_compat.RESTARTS:
            raise
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            raise CannotCompile(
                f"fails in the compiler ({type(error).__name__}: {summary})"
            ) from error
        self._sizes = dynamo_compat.SymbolicSizes(module)
        if not self._sizes.determine(size for each in self._blanks for size in each.shape):
            raise CannotCompile("has a layer whose number of rows depends on the data")
        self._blanks_for = functools.lru_cache(_SHAPES_KEPT)(self._make_blanks)

    def blanks(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Return the blanks in the shapes that these arguments give the sites. They are shared."""
        return self._blanks_for(self._sizes.read(arguments))

    def compiled(self, arguments: Sequence[Any], blanks: Sequence[Tensor]) -> Any:
        inputs = [*arguments, *blanks]
        for index in self.trained:
            inputs[index] = inputs[index].detach()
        return self._run(*inputs)

    def _make_blanks(self, symbols: tuple[int, ...]) -> list[Tensor]:
        size_of: Callable[[Any], int] = self._sizes.evaluator(symbols)
        return [blank([*map(size_of, own.shape)], own.dtype, own.device) for own in self._blanks]


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad
