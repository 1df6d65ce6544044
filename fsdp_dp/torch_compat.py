"""Every use of a torch API that is private, or that differs between supported releases.

Those of the compiler are in `dynamo_compat`, and of activation checkpoints in `recompute_compat`.
"""

import datetime
import functools
import itertools
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import worker
from torch.utils.hooks import RemovableHandle

# What `pack_padded_sequence` and `F.grouped_mm` come down to.
PACK = torch._pack_padded_sequence
GROUPED_MM = torch._grouped_mm

# These run for every layer, where a Python function around them would double their time.
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
# An autograd function's forward switches forward-mode gradients off, which `no_grad` does not.
outside_autograd_functions: Callable[[], bool] = torch._C._is_fwd_grad_enabled
assert_on_device: Callable[[Tensor, str], None] = torch._assert_async  # with no wait
function_modes: Callable[[], int] = torch._C._len_torch_function_stack  # how many are active
is_view: Callable[[Tensor], bool] = Tensor._is_view
# Returns None unless activations are now checkpointed or offloaded.
saved_tensors_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
local_shard: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")  # of a DTensor

innermost_mode: Callable[[], Any] = torch.overrides._get_current_function_mode
_VERSION = operator.attrgetter("_version")
_MEMBERS, _VALUES = operator.attrgetter("_modules", "_parameters"), operator.methodcaller("values")
_DISPATCH_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class NotifiedByGradScaler:
    """An optimizer on which `GradScaler.step` sets `grad_scale` before it steps."""

    _step_supports_amp_scaling = True


class RandomOperations(TorchDispatchMode):
    """Has `handle(operation, args, kwargs)` run each ATen operation that may draw numbers."""

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._handle(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def act_as_worker(dataset: Any, workers: int) -> None:
    """Make `get_worker_info` describe this process as the first of a loader's workers."""
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=workers, seed=0, dataset=dataset)


def version(tensor: Tensor) -> int:
    """Return a counter that each in-place write to `tensor`, or to a view of it, raises."""
    try:
        return tensor._version
    except RuntimeError:  # a tensor of inference mode has none
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return the `version` of each."""
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def store_of(group: dist.ProcessGroup | None) -> dist.Store:
    """Return the store through which the ranks of `group`, or else all ranks, have met."""
    c10d = dist.distributed_c10d
    return c10d._get_process_group_store(group or c10d._get_default_group())


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    """Return how long a collective of `group` may take, or else a wait in its store."""
    for device in group._device_types:
        if options := getattr(group._get_backend(device), "options", None):
            return options._timeout
    return store_of(group).timeout  # type: ignore[attr-defined]


def sharded_like(whole: DTensor, local: Tensor) -> DTensor:
    """Return `local` as a shard of `whole`'s kind, in a tenth of the time of `from_local`."""
    return DTensor(local, whole._spec, requires_grad=False)


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Return the live table of `module`'s direct parameters, in which FSDP2 swaps the entries."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of `module`'s direct buffers."""
    return module._buffers


def members(modules: Sequence[nn.Module]) -> Iterator[Any]:
    """Yield the direct children and parameters of `modules`, with no Python call for any."""
    tables = itertools.chain.from_iterable(map(_MEMBERS, modules))
    return itertools.chain.from_iterable(map(_VALUES, tables))


def is_spectral_norm(module: nn.Module) -> bool:
    """Tell whether `module` is what `parametrizations.spectral_norm` registers."""
    return isinstance(module, nn.utils.parametrizations._SpectralNorm)


def is_batch_norm(module: nn.Module) -> bool:
    """Tell whether `module` is any of torch's batch norms, lazy and synchronised ones included."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def unwatched() -> AbstractContextManager[Any]:
    """Return a context in which no `TorchFunctionMode` sees, and so slows, the operations."""
    return torch._C.DisableTorchFunction()


def subclasses_unheard() -> AbstractContextManager[Any]:
    """Return a context in which no tensor subclass sees the operations on it."""
    return torch._C.DisableTorchFunctionSubclass()


@functools.cache
def python_body(function: Any) -> Callable[..., Any] | None:
    """Return a copy of a function of `torch.nn.functional` that shows a mode its steps, not itself.

    torch 2.13 has `redispatch_function` for this, but 2.11 does not.
    """
    if not isinstance(function, types.FunctionType) or function.__globals__ is not vars(F):
        return None
    scope = vars(F) | dict.fromkeys(_DISPATCH_TESTS, lambda *_: False)
    code, defaults = function.__code__, function.__defaults__
    body = types.FunctionType(code, scope, function.__name__, defaults, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def dispatched_as(operation: Any) -> list[Any]:
    """Return the objects under which a mode may see a `torch.library` operation, or any other."""
    operation = getattr(operation, "_opoverload", operation)
    if isinstance(operation, torch._ops.OpOverload):
        return [operation, operation.overloadpacket]
    if isinstance(operation, torch._ops.OpOverloadPacket):
        return [operation, *(getattr(operation, name) for name in operation.overloads())]
    return [operation]


def saved_tensors_kept() -> AbstractContextManager[Any]:
    """Return a context in which autograd keeps what it saves, even inside a checkpoint."""
    if saved_tensors_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def running_backward() -> int:
    """Return the id of the innermost backward that this thread works on, or -1."""
    return torch._C._current_graph_task_id()


def start_backward_towards(roots: Sequence[Any], gradients: Any, ends: Sequence[Tensor]) -> None:
    """Run what `torch.autograd.grad` runs for these edges, less its checks of each of `ends`."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(gradients), True, False, tuple(ends), True, accumulate_grad=False
    )


def in_a_backward() -> bool:
    return running_backward() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called when the running backward has accumulated all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_keeps_graph() -> bool:
    """Tell whether the running backward has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def returns_gradient_of(node: Any) -> bool:
    """Tell whether `torch.autograd.grad` is running, and was asked for the leaf behind `node`."""
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


def backward_reaches(node: Any) -> bool:
    """Tell whether the running backward runs `node`, or returns the gradient that gets there."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # see `returns_gradient_of`
        return True


def count_backwards() -> int:
    """Return how many backwards this process has started. Asking starts one, with no launch."""
    leaf, found = _counting_leaf()
    start_backward_towards([leaf], [leaf], [leaf])
    return found.pop()


@functools.cache
def _counting_leaf() -> tuple[Tensor, list[int]]:
    found: list[int] = []
    with torch.inference_mode(False):
        leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: found.append(running_backward()))
    return leaf, found


def count_hooks(tensor: Tensor) -> int:
    """Return how many hooks `register_hook` has put on a leaf."""
    return len(tensor._backward_hooks or ())


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without the Python around it and around `function.backward`.

    That serves functorch and other spellings of the backward, and takes as long as a tap itself.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# The methods through which autograd runs a custom function's backward.
BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]


def function_of(node: Any) -> type | None:
    """Return the `torch.autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def add_each_(totals: list[Tensor], values: list[Tensor]) -> None:
    """Add each of `values` to its total, in one launch where the device can."""
    torch._foreach_add_(totals, values)


def _parameter_groups(modules: Iterable[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (module._get_fsdp_state() for module in modules):
        several = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one, or none
        groups += filter(None, [state._fsdp_param_group] if several is None else several)
    return groups


def gathered_parameters(modules: Iterable[Any]) -> list[Tensor]:
    """Return the objects that these FSDP2 modules have so far put in their shards' place."""
    entries = (entry for group in _parameter_groups(modules) for entry in group.fsdp_params)
    found = (getattr(entry, "_unsharded_param", None) for entry in entries)
    return [parameter for parameter in found if parameter is not None]


def hide_gathers(modules: Iterable[Any], mode: TorchFunctionMode) -> Callable[[], None]:
    """Keep `mode` from seeing FSDP2 gather and free these modules' weights. Return the undoing.

    That is more operations than a block's forward has. What FSDP2 does to a block's inputs stays in
    sight.
    """

    def hidden(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.overrides._get_current_function_mode() is not mode:
            return method(*args, **kwargs)
        torch._C._pop_torch_function_stack()
        try:
            return method(*args, **kwargs)
        finally:
            torch._C._push_on_torch_function_stack(mode)

    wrappers = [
        (vars(group), name, functools.partial(hidden, types.MethodType(method, group)))
        for group in _parameter_groups(modules)
        for name in ("unshard", "wait_for_unshard", "post_forward", "post_backward")
        for method in [getattr(type(group), name)]
    ]
    for attributes, name, wrapper in wrappers:
        attributes[name] = wrapper

    def undo() -> None:
        for attributes, name, wrapper in wrappers:
            if attributes.get(name) is wrapper:  # and not a later engine's
                del attributes[name]

    return undo


@contextmanager
def prefetch_order_kept(modules: Iterable[Any]) -> Iterator[None]:
    """Have the next backward of these FSDP2 modules prefetch as the one inside this context does.

    FSDP2 uses up, and then clears, its record of the forward's order.
    """
    groups = _parameter_groups(modules)
    lists = [group._post_forward_indices for group in groups]
    contexts = {id(group.comm_ctx): group.comm_ctx for group in groups}.values()
    lists += [getattr(context, "post_forward_order", []) for context in contexts]
    copies = list(map(list, lists))
    yield
    for entries, before in zip(lists, copies, strict=True):
        entries[:] = before


def end_fsdp_pass(modules: Iterable[Any]) -> None:
    """Run the callback with which FSDP2 ends a backward, and which an error skips."""
    for state in (module._get_fsdp_state() for module in modules):
        if state._is_root:
            state._root_post_backward_final_callback()
            state._state_ctx.iter_forward_root = None


def fsdp_shards_integers() -> bool:
    """Tell whether FSDP2 is known to take integer parameters. In torch 2.11 it raises."""
    return torch.__version__ >= "2.13"  # a TorchVersion, which compares as a version


def make_fsdp_root(module: Any) -> None:
    """Settle that `module` is the root, which FSDP2 else takes the first one called to be."""
    module._get_fsdp_state()._lazy_init()


def in_fsdp_forward(module: Any) -> bool:
    return module._get_fsdp_state()._training_state.name == "FORWARD"


def count_collectives(group: dist.ProcessGroup) -> int:
    """Return how many collectives this rank has started in `group`, where its back ends tell."""
    count = 0
    for device in group._device_types:
        with suppress(RuntimeError):
            count += group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def leaf_of(node: Any) -> Tensor | None:
    """Return the tensor whose gradient this autograd node accumulates, if it does that."""
    return getattr(node, "variable", None)


def is_fsdps(hook: Any) -> bool:
    """Tell whether FSDP2 has made this hook for a tensor."""
    return getattr(hook, "__module__", "").startswith("torch.distributed.")


def map_over_rows(function: Callable[[Tensor], tuple[Tensor, ...]], rows: Tensor) -> list[Tensor]:
    """Return the stacked results of `function`, which runs a backward, for each of `rows`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of operations for which torch itself loops
            return list(torch._vmap_internals._vmap(function)(rows))
    except RuntimeError:  # one for which it cannot
        return [torch.stack(column) for column in zip(*map(function, rows), strict=True)]


def start_reduce_scatter(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> Any:
    """Start summing `source` over `group`, one equal part into each rank's `output`."""
    # torch 2.13 renamed the call and deprecated the old name.
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, source, group=group, async_op=True)


# The method that runs a module's hooks and forward. `Module.__call__` looks it up on the instance.
CALL_WITH_HOOKS = "_call_impl"


def module_being_called(default: nn.Module) -> nn.Module:
    """In a stand-in for `CALL_WITH_HOOKS`, return the module whose `__call__` has called it."""
    if torch.compiler.is_dynamo_compiling():
        return default
    frame = sys._getframe(2)
    is_torchs = frame.f_code is nn.Module._wrapped_call_impl.__code__
    return frame.f_locals["self"] if is_torchs else default


def forward_hooks(module: nn.Module) -> Mapping[int, Callable[..., Any]]:
    """Return `module`'s forward hooks by their handles' ids, in the order in which they run."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Mapping[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def register_pre_hook_before(
    module: nn.Module, hook: Callable[..., Any], other: Callable[..., Any]
) -> RemovableHandle:
    """Register a forward pre-hook that runs just before the registered one `other`."""
    hooks: Any = module._forward_pre_hooks
    earlier = list(itertools.takewhile(lambda key: hooks[key] is not other, hooks))
    handle = module.register_forward_pre_hook(hook, prepend=True)
    for key in reversed(earlier):
        hooks.move_to_end(key, last=False)
    return handle


def set_timeout(group: dist.ProcessGroup, timeout: datetime.timedelta) -> None:
    """Set how long a collective of `group` may take."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def skip_uniform_dtype_check(fsdp_module: Any) -> None:
    """Keep FSDP2 from asserting that the trainable parameters of a group share one dtype."""
    state = fsdp_module._get_fsdp_state()
    # torch 2.11 has one group at most.
    groups = (
        state._fsdp_param_groups
        if hasattr(state, "_fsdp_param_groups")
        else [state._fsdp_param_group]
    )
    for group in filter(None, groups):
        if len({entry.sharded_param.dtype for entry in group.fsdp_params}) > 1:
            group._init_mp_dtypes = functools.partial(_init_dtypes_as_if_uniform, group)


def _init_dtypes_as_if_uniform(group: Any) -> None:
    trainable = [e.sharded_param for e in group.fsdp_params if e.sharded_param.requires_grad]
    hidden = [parameter for parameter in trainable if parameter.dtype != trainable[0].dtype]
    try:
        for parameter in hidden:
            parameter.requires_grad = False
        type(group)._init_mp_dtypes(group)
    finally:
        for parameter in hidden:
            parameter.requires_grad = True
