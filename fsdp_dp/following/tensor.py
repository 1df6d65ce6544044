"""The tensor subclass that records the operations on it. See Note [Following]."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.following import operations as ops
from fsdp_dp.following import raw_gradients
from fsdp_dp.following.lines import quoted, users_line
from fsdp_dp.following.trace import MANY, TRACE, Backward, Kind, Node, Ref, Result
from fsdp_dp.precision.dtypes import autocast_dtype
from fsdp_dp.trees import map_tensors, tensors_in

_WHOLE, _SAMPLED = 2**15, 8  # of a result that has more elements, so many features are kept
_LISTS = (tuple, list)


class _Thread(threading.local):
    paused = 0


_THREAD = _Thread()


class Followed(Tensor):
    """A tensor that was made from a private loader's batch, or by a private model.

    It prints and pickles as a plain tensor. Nothing is recorded inside a model or a backward.
    """

    ref: Ref

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in ops.IGNORED:
            with torch_compat.subclasses_unheard():
                return func(*args, **kwargs)
        recording = not _THREAD.paused and not torch_compat.in_a_backward()
        func = ops.BACKWARD if func is Tensor.backward else func  # a patch of it has run already
        if func in ops.BACKWARDS or func is torch.autograd.grad:
            return _differentiate(func, args, kwargs, recording)
        alone = len(types) == 1 or all(kind is cls or kind is Tensor for kind in types)
        if not recording:
            with torch_compat.subclasses_unheard() if alone else _as_plain((args, kwargs)):
                return func(*args, **kwargs)
        if not alone:  # another subclass must have its say
            with _as_plain((args, kwargs)):
                return func(*args, **kwargs)
        with torch_compat.subclasses_unheard():
            return _record(func, args, kwargs)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        with _as_plain(self):
            return self.__repr__(**options)

    def __format__(self, specification: str) -> str:
        with _as_plain(self):
            return format(self, specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def pause(by: int) -> None:
    """With 1, stop recording on this thread. With -1, go on."""
    _THREAD.paused += by


@contextlib.contextmanager
def paused() -> Iterator[None]:
    pause(1)
    try:
        yield
    finally:
        pause(-1)


def plain(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a view of it that is not followed."""
    if type(tensor) is not Followed:
        return tensor
    with torch_compat.subclasses_unheard():
        return tensor.as_subclass(Tensor)


def stripped(tree: Any) -> Any:
    """Return `tree` with `plain` tensors, which are the same where the given ones are."""
    views = {id(t): plain(t) for t in tensors_in(tree) if type(t) is Followed}
    return map_tensors(lambda tensor: views.get(id(tensor), tensor), tree) if views else tree


def mark(tensor: Tensor, node: Node) -> None:
    """Make `tensor`, in place, the next result of `node`."""
    tensor.ref = Ref(node, len(node.results))  # type: ignore[attr-defined]
    node.results.append(Result(tensor.shape, tensor.dtype, tensor.device))
    tensor.__class__ = Followed


def unmark(tensor: Tensor) -> None:
    if type(tensor) is Followed:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        del tensor.ref


def can_follow(value: Any) -> bool:
    return (
        type(value) in (Tensor, Followed) and value.layout == torch.strided and not value.is_nested
    )


def holds_records(tree: Any) -> bool:
    """Tell whether a tensor in `tree` was made from a private loader's batch."""
    return any(type(t) is Followed and t.ref.node.origins for t in tensors_in(tree))


def forbid_records(model: object, forbidden: bool) -> None:
    """While a `model` gets plain gradients, refuse any backward from the private data."""
    (TRACE.public.add if forbidden else TRACE.public.discard)(model)


def refuse_records(tree: Any) -> None:
    if holds_records(tree):
        raise RuntimeError(
            "under non_private() or disable_hooks() the model gets plain gradients, with no "
            "clipping and no noise, but this comes from the private loader; use public data here, "
            "and the private batches outside"
        )


def row_wise(arguments: Any) -> Node:
    """Return the node of a computation that the engine does not follow inside."""
    reading = _Reading(links_numbers=False)
    with torch_compat.subclasses_unheard():
        template = map_tensors(reading.of, arguments)
    node = Node(Kind.ROW_WISE, None, ((template,), {}), reading.nodes, 1)
    node.inputs = hash(tuple(reading.kinds))
    node.line, node.differentiable = users_line(), torch.is_grad_enabled()
    TRACE.add(node)
    return node


def mark_result(node: Node, tensor: Tensor, sample: Tensor | None = None) -> None:
    """Make `tensor` a result of a `row_wise` node. A replay fills a large one from a `sample`."""
    with torch_compat.subclasses_unheard():
        if tensor.numel() <= _WHOLE or tensor.dim() < 2:
            whole = sample is not None and sample.shape == tensor.shape
            sample = sample if whole else tensor.detach().clone()
        node.values.append(tensor.detach()[..., :_SAMPLED].clone() if sample is None else sample)
        mark(tensor, node)


class _Reading:
    """Turns an operation's arguments into a node's."""

    def __init__(self, links_numbers: bool) -> None:
        self.nodes: list[Node] = []
        self.kinds: list[Any] = []  # for the signature
        self._links_numbers = links_numbers

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind is Followed:
            self._depend_on(node := value.ref.node)
            if TRACE.writes and (write := TRACE.writes.get(value.untyped_storage(), node)) != node:
                self._depend_on(write)
            return value.ref
        if kind in _LISTS:
            return kind(map(self.of, value))
        if kind is str or kind is bool:
            self.kinds.append(value)
        elif isinstance(value, int | float):
            if self._links_numbers and (source := TRACE.numbers.source_of(value)) is not None:
                self._depend_on(source)
                return Ref(source, 0)
            # A weight of 0 or 1 may hide a term that a later step has.
            self.kinds.append(0 if abs(value) < 1e-3 else 1 if abs(value - 1) < 1e-3 else 2)
        elif kind is slice:
            ends = value.start, value.stop, value.step
            return slice(*(int(end) if type(end) is Followed else end for end in ends))
        return value

    def _depend_on(self, node: Node) -> None:
        self.nodes.append(node)
        self.kinds.append(node.signature)


def _record(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func in ops.SIZES or func in ops.READ_NONE:
        if type(first) is Followed:
            for origin in first.ref.node.origins:
                origin.size_was_read = True
        return func(*args, **kwargs)
    if func in ops.READ_FIRST and type(first) is not Followed:
        return func(*args, **kwargs)
    if ops.communicates(func):
        if ops.gathers(func) and holds_records(args[1:]):
            _mark_as_others(tensors_in(first))
        return func(*args, **kwargs)
    if func == ops.GET_GRAD:
        return _as_gradients([func(first)], first)[0]
    target = ops.written_by(func, args, kwargs)
    if target is not None and not can_follow(target):
        return func(*args, **kwargs)
    reading = _Reading(func in ops.ARITHMETIC)
    given, named = (args, kwargs) if target is None else _before_write(func, args, kwargs, target)
    arguments = list(map(reading.of, given)), {key: reading.of(v) for key, v in named.items()}
    result = func(*args, **kwargs)
    if target is None and result is first:  # a cast that had nothing to do
        return result

    node = Node(Kind.OPERATION, func, arguments, reading.nodes, hash((func, *reading.kinds)))
    if target is not None:
        mark(target, node)
        TRACE.writes[target.untyped_storage()] = node
    elif func in ops.TO_NUMBER:
        result = TRACE.numbers.note(result, node)
    elif not _mark_new(result, node, args):
        _note_side_effects(func, args, node)
        return result
    node.line = users_line()
    # An autograd function's forward stands in for the backward that it brings.
    inside = not torch_compat.outside_autograd_functions()
    node.in_function = inside and not torch.is_inference_mode_enabled()
    node.differentiable = torch.is_grad_enabled() or node.in_function
    if torch_compat.any_autocast() and node.results:
        node.autocast = autocast_dtype(node.results[0].device)
    if func in ops.LIKELIHOODS and isinstance(args[1], Tensor):
        node.values = [args[1].detach()]
    elif node.origins and _writes_statistics(func, args, kwargs):
        _warn_of_running_statistics(node)
    TRACE.add(node)
    return result


def _mark_as_others(tensors: Sequence[Tensor]) -> None:
    """Follow tensors that hold the records of other ranks."""
    node = Node(Kind.FORGOTTEN, None, ((), {}), (), 0)
    node.origins = frozenset([MANY])
    for tensor in filter(can_follow, tensors):
        mark(tensor, node)


def _before_write(func: Any, args: Any, kwargs: Any, target: Tensor) -> tuple[Any, Any]:
    """Save what a replay needs of `target`. Return the arguments with that in its place."""
    if type(target) is Followed:
        storage = target.untyped_storage()
        for reference in (r for origin in target.ref.node.origins for r in origin.sources):
            if (source := reference()) and source.values[0].untyped_storage() is storage:
                source.values = [source.values[0].clone()]
        if func not in ops.OVERWRITE or target.ref.node.kind is not Kind.FORGOTTEN:
            return args, kwargs
    before = target.detach()
    before = before.new_zeros(()).expand_as(before) if func in ops.OVERWRITE else before.clone()
    return (
        [before if value is target else value for value in args],
        {key: before if value is target else value for key, value in kwargs.items()},
    )


def _mark_new(result: Any, node: Node, args: Sequence[Any]) -> bool:
    """Mark the tensors that an operation has made, and tell whether there are any."""
    found = False
    for tensor in tensors_in(result):
        if type(tensor) is Tensor and can_follow(tensor) and not any(tensor is a for a in args):
            mark(tensor, node)
            found = True
        else:
            node.results.append(Result(torch.Size(), tensor.dtype, tensor.device))
    return found


def _note_side_effects(func: Any, args: Sequence[Any], node: Node) -> None:
    if func in ops.TO_ARRAY:
        for origin in node.origins:
            origin.left_torch = True
    elif func == ops.SET_DATA and type(args[0]) is type(args[1]) is Followed:
        args[0].ref = args[1].ref


def _writes_statistics(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is F.instance_norm:
        return kwargs["use_input_stats"] and kwargs["running_mean"] is not None
    return func is F.batch_norm and kwargs["training"] and args[1] is not None


def _warn_of_running_statistics(node: Node) -> None:
    warnings.warn(
        "A norm layer in training mode writes the private data's mean and variance into its "
        "running statistics, with no noise, so ε does not cover that module. Put it in eval mode, "
        f"or give it public data.{quoted([node.line])}",
        stacklevel=2,
    )


def _differentiate(func: Any, args: Any, kwargs: Any, recording: bool) -> Any:
    if not recording or func is torch.autograd.grad:
        with _as_plain((args, kwargs)):
            result = func(*args, **kwargs)
        return type(result)(_as_gradients(result, args[1])) if recording else result
    loss = _scalar_loss(args[0], kwargs.get("gradient", kwargs.get("grad_tensors")))
    if TRACE.public:
        refuse_records(loss)
    backward = TRACE.backward = Backward(loss.ref) if type(loss) is Followed else None
    watching = raw_gradients.watched(backward.loss.node) if backward else contextlib.nullcontext()
    try:
        with watching, _as_plain((args, kwargs)):
            func(*args, **kwargs)
    finally:
        TRACE.backward = None
    if backward:
        for callback in backward.afterwards:
            callback()
    return None


def _scalar_loss(roots: Any, gradients: Any) -> Any:
    """Return the one number whose backward this is."""
    losses = tensors_in(roots)
    weights = gradients if type(gradients) in _LISTS else [gradients] * len(losses)
    terms = [
        loss if weight is None else (loss * weight.detach()).sum()
        for loss, weight in zip(losses, weights, strict=False)
    ]
    return sum(terms[1:], terms[0]) if terms else None


def _as_gradients(gradients: Sequence[Any], inputs: Any) -> Sequence[Any]:
    """Follow the gradients by followed `inputs`, as an attack on them is made of those."""
    for gradient, tensor in zip(gradients, tensors_in(inputs), strict=False):
        if type(tensor) is Followed and can_follow(gradient):
            mark_result(row_wise(tensor), gradient)
    return gradients


@contextlib.contextmanager
def _as_plain(tree: Any) -> Iterator[None]:
    """Hide the subclass of these very tensors, and leave other subclasses as they are."""
    followed = [tensor for tensor in tensors_in(tree) if type(tensor) is Followed]
    try:
        for tensor in followed:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        yield
    finally:
        for tensor in followed:
            tensor.__class__ = Followed
