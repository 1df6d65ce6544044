"""Every use of the private API behind `torch.compile`."""

import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.types import ConvertFrameReturn

from fsdp_dp.graphs import walk
from fsdp_dp.torch_compat import function_of, in_a_backward

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module behind a result of `torch.compile(module)`, and any other as it is."""
    while isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    return module


class Compiled(NamedTuple):
    """One result of `torch.compile`."""

    name: str
    module: nn.Module | None  # if it is around one's call, or one of its methods
    options: dict[str, Any]  # with which `torch.compile` does the same, less `fullgraph`


def compiled_in_place(module: nn.Module) -> Compiled | None:
    """Return what `module.compile()` has made, if it was called."""
    wrapper: Any = module._compiled_call_impl
    if not isinstance(wrapper, types.FunctionType) or wrapper.__code__ is not _COMPILE_WRAPPER:
        return None
    cells = dict(zip(_COMPILE_WRAPPER.co_freevars, wrapper.__closure__ or (), strict=True))
    return _described({name: cells[name].cell_contents for name in ("self", "fn")})


def under_compile() -> bool:
    """Tell whether Dynamo traces the caller, or would trace the functions that it calls."""
    return torch.compiler.is_dynamo_compiling() or _callback_in_force() is not None


def compiled_around_here() -> Compiled | None:
    """Return the innermost one that is running."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _COMPILE_WRAPPER:
        frame = frame.f_back
    return None if frame is None else _described(frame.f_locals)


def _described(wrapper: Mapping[str, Any]) -> Compiled:
    context, function = wrapper["self"], wrapper["fn"]
    options = {"backend": backend_of(context.callback), "dynamic": context._dynamic}
    name = getattr(function, "__qualname__", type(function).__qualname__)
    while function is not None:
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            return Compiled(type(owner).__name__, owner, options)
        function = getattr(function, "__wrapped__", None)
    return Compiled(name, None, options)


_callback_in_force = c_eval_frame.get_eval_frame_callback
_COMPILE_WRAPPER: Any = next(
    code
    for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    if getattr(code, "co_name", None) == "compile_wrapper"
)
# Dynamo's graphs hold this for `checkpoint(...)`.
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
# And these for the two ends of `with torch.autocast(...)`. The first returns the second's argument.
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
# With these, a back end has Dynamo trace the code anew.
RESTARTS = torch._dynamo.exc.RestartAnalysis
# The package whose autograd function runs a compiled backward.
COMPILED = "torch._functorch._aot_autograd."
_SKIP = c_eval_frame._FrameAction.SKIP
_SKIPPED = c_eval_frame._FrameExecStrategy(_SKIP, _SKIP)  # a frame, and those that it calls
# Dynamo takes the first graph that fits a call, and a checkpoint's recomputation must take its
# forward's. So the graphs stay in the order of their making. One that a recomputation needs for
# itself, as its input is no view where the forward's was, goes first, for later forwards to take.
_put_latest_graph_first = c_eval_frame._set_lru_cache  # type: ignore[attr-defined]


@contextmanager
def callbacks_replaced(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Run each compiled function under `replace(its callback)`, or eagerly where that is None.

    A callback is what Dynamo calls to compile a frame. Each result of `torch.compile` has its own.
    Under any stance but the default one, all run eagerly.
    """
    before = eval_frame._callback_from_stance
    wanted = getattr(before, "wanted", eval_frame._stance.stance == "default")

    def choose(callback: Any) -> Any:
        if (chosen := replace(callback) if callback and wanted else None) is not None:
            _put_latest_graph_first(False)
        return chosen

    choose.wanted = wanted  # type: ignore[attr-defined]
    with torch.compiler.set_stance("force_eager"):  # which holds should torch not call `choose`
        eval_frame._callback_from_stance = choose
        try:
            yield
        finally:
            eval_frame._callback_from_stance = before


def callback_for(
    backend: Callable[..., Any], may_compile: Callable[[], bool], most_graphs: int
) -> Any:
    """Return a callback that allows graph breaks, and gives each graph to `backend`.

    Unless `may_compile()`, a new frame runs eagerly this once, even if `backend` has just raised.
    """
    convert = eval_frame._create_wrapped_callback(backend)

    def callback(*frame: Any) -> Any:
        if may_compile():
            _put_latest_graph_first(in_a_backward())
            try:
                with torch._dynamo.config.patch(
                    # Else a checkpoint stays eager if its code sets as much as a context variable.
                    skip_fwd_side_effects_in_bwd_under_checkpoint=True,
                    # Else a block's hooks never run if a block without them made the graph.
                    skip_nnmodule_hook_guards=False,
                    recompile_limit=max(torch._dynamo.config.recompile_limit, most_graphs),
                ):
                    return convert(*frame)
            except torch._dynamo.exc.BackendCompilerFailed:
                if may_compile():
                    raise
        return ConvertFrameReturn(frame_exec_strategy=_SKIPPED, apply_to_code=False)

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    return callback


def backend_of(callback: Any) -> Any:
    """Return the back end behind `callback`, less CUDA graphs, which overwrite their results."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    if isinstance(callback, torch._TorchCompileInductorWrapper):
        callback = copy.copy(callback)
        callback.config = callback.config | {"triton.cudagraphs": False}
    return callback


def allow_in_compiled_code(subclass: type[Tensor]) -> None:
    """Let the check of a graph's first run take this subclass, which has no dispatch of its own."""
    wrappers: Any = importlib.import_module(f"{COMPILED}runtime_wrappers")
    if subclass not in (handled := getattr(wrappers, "HANDLED_TYPES", ())):
        wrappers.HANDLED_TYPES = (*handled, subclass)


def never_compiled_alone(function: _Function) -> _Function:
    """Have Dynamo trace `function` within compiled code, but leave it be at a graph break."""
    c_eval_frame.set_code_exec_strategy(function.__code__, _SKIPPED)
    return function


def hides_python(target: Any) -> bool:
    """Tell whether a mode sees less of this node of Dynamo's than of the code it stands for."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return not target.name().startswith(("flex_attention", "triton_kernel_wrapper"))
    return target in (torch._C._autograd._get_data_attr, Tensor.set_)  # type: ignore[attr-defined]


def without_values() -> AbstractContextManager[Any]:
    """Return a context whose new tensors have a device and a storage's size, but no memory."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def making_examples() -> AbstractContextManager[Any]:
    """In a back end, return a context whose new tensors can be the example inputs of a graph."""
    return torch._guards.TracingContext.get().fake_mode  # type: ignore[return-value]


def compile_for_many_backwards(
    backend: Any, module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Return `backend(module, examples)`, with a backward that leaves its saved tensors intact."""
    with torch._functorch.config.patch(donated_buffer=False):
        compiled = backend(module, examples)
    told = False

    def run(*inputs: Any) -> Any:
        nonlocal told
        outputs = compiled(*inputs)
        if not told:  # torch refuses `retain_graph` unless the list of donated buffers is empty
            nodes = walk(getattr(output, "grad_fn", None) for output in outputs)
            for function in filter(None, map(function_of, nodes)):
                if function.__module__.startswith(COMPILED):
                    function.metadata.bw_donated_idxs = []  # type: ignore[attr-defined]
            told = True
        return outputs

    return run


class SymbolicSizes:
    """Works out the symbolic sizes in one of Dynamo's graphs from its arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._places: dict[Any, tuple[int, int | None]] = {}
        for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
            example = node.meta["example_value"]
            sizes = enumerate(example.shape) if isinstance(example, Tensor) else [(None, example)]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._places.setdefault(size.node.expr, (index, axis))

    def determine(self, sizes: Iterable[Any]) -> bool:
        symbolic = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
        return all(size.free_symbols <= self._places.keys() for size in symbolic)

    def read(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            arguments[index] if axis is None else arguments[index].shape[axis]
            for index, axis in self._places.values()
        )

    def evaluator(self, values: tuple[int, ...]) -> Callable[[Any], int]:
        """Return a function that gives any size, where `read` has returned these `values`."""
        known = dict(zip(self._places, values, strict=True))
        evaluate = functools.cache(lambda expression: int(expression.xreplace(known)))
        return lambda size: evaluate(size.node.expr) if isinstance(size, torch.SymInt) else size
