"""Watches the operations of a forward, and sends those on trainable parameters to their rules."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fsdp_dp import dynamo_compat, torch_compat
from fsdp_dp.clipping.compiled.tracing import run_traced
from fsdp_dp.clipping.forward.batch import Batch, BatchShape
from fsdp_dp.clipping.forward.indexing import GET, SET, keeps_first_axis
from fsdp_dp.clipping.forward.operations import (
    COPIES,
    FILLED_UNSEEN,
    LISTS,
    METADATA,
    READS,
    TAKE_LISTS,
    VIEWS,
    operands_of,
)
from fsdp_dp.clipping.forward.param_use import Formula, ParamUse
from fsdp_dp.clipping.forward.parameters import still_sharded
from fsdp_dp.clipping.forward.provenance import Provenance, Source, ViewLayout
from fsdp_dp.clipping.forward.reductions import REDUCTIONS
from fsdp_dp.clipping.forward.routing import FOLLOWED_ALWAYS, Routes
from fsdp_dp.clipping.forward.state_guard import StateGuard
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.clipping.forward.tap import Listener, apply_product_tap, apply_tap
from fsdp_dp.clipping.forward.totals import Totals
from fsdp_dp.clipping.rules import RULES
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.operations import GET_DATA
from fsdp_dp.trees import tensors_in

_GET_NODE = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_is_being_compiled = torch.compiler.is_dynamo_compiling


class Intercepted(NamedTuple):
    """What the interceptor has seen of one forward."""

    uses: list[ParamUse]
    doubts: list[Tensor | bool]  # See Note [Routing].
    input_sizes: list[int]  # that of every use, for the caller to fill
    custom_operations: int  # those that ran inside autograd functions
    hooked: bool  # whether the user's code may have hooked a gradient


class Observed(NamedTuple):
    """What the interceptor has seen of one part of a forward."""

    uses: list[ParamUse]
    followed: bool  # whether it had routes or totals to follow
    cuts_rows: bool
    shows_python: bool


class Interceptor(TorchFunctionMode):
    """Active during the model's forward, and during its backward for checkpoints' recomputation."""

    def __init__(self, provenance: Provenance, guard: StateGuard, batch_first: bool) -> None:
        super().__init__()
        self.provenance, self.routes = provenance, Routes(provenance)
        self.totals = Totals(self, provenance, self.routes, batch_first)
        self._totals, self._total_nodes = self.totals.tables
        self._tapping = True
        self.listener: Listener | None = None
        self.recomputes = False  # whether a backward may run a part of the forward again
        self.token = torch.empty(0, device="cpu", requires_grad=True)
        self._guard = guard
        self._uses: list[ParamUse] = []
        self._input_sizes: list[int] = []
        self._batch_shape = BatchShape()
        self._custom, self._hooked, self._intercepts_backward = 0, False, False
        self._from_arguments: ByIdentity[bool] | None = None
        # Uses on constants from outside the model, or from Python, which `provenance` cannot know.
        self._constant: set[tuple[str, tuple[str, ...]]] = set()
        # Of the operation whose rule is running.
        self.batch_independent = False  # all its operands are
        self.derivable = False  # they are, and its result could be traced to them
        self._operands: Sequence[Tensor] = ()  # if `_follow` has listed them
        self._checkpointed = False
        self._known, self._followed = provenance.table.entries.keys(), self.routes.tables
        self._careful = False  # whether rows, or the arguments, are being followed
        # These may matter even if no table holds an operand.
        self._special = {*guard.checks, *READS, *TAKE_LISTS, *FOLLOWED_ALWAYS}
        self._special |= {GET_DATA, _GET_NODE, Tensor.register_hook}

    @property
    def batch_shape(self) -> BatchShape:
        """Of the forward that is running or being recomputed."""
        return self._batch_shape

    @batch_shape.setter
    def batch_shape(self, batch_shape: BatchShape) -> None:
        self._batch_shape, self.routes.examples = batch_shape, batch_shape.examples

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch_compat.checkpoints_not_reentrant(), self:
            yield

    @contextlib.contextmanager
    def listening(self, listener: Listener, intercepted: bool) -> Iterator[None]:
        """Send the taps' gradients to `listener`, which tells whether each flows on."""
        self.listener, self._intercepts_backward = listener, intercepted
        try:
            # A checkpoint must recompute the graph that its forward built.
            with self.active() if intercepted else torch_compat.checkpoints_not_reentrant():
                yield
        finally:
            self.listener = None
            self.finish(None)

    @contextlib.contextmanager
    def watching(self, routed: bool) -> Iterator[None]:
        """Follow a replay's totals, and their rows if `routed`, but send nothing to a rule."""
        self._tapping, self.routes.without_gradients = False, routed
        try:
            with self.active():
                yield
        finally:
            self._tapping, self.routes.without_gradients = True, False

    def begin(self, batch: Batch, first_steps: bool) -> None:
        """Prepare for a forward. In the `first_steps`, find the uses that no argument reaches."""
        self.finish(None)
        self.batch_shape = batch.shape
        self.routes.python_saw_data = batch.has_numbers
        probed = first_steps and any(t.dim() and len(t) > 1 for t in batch.tensors)
        self._from_arguments = ByIdentity[bool]() if probed else None
        self._careful = probed or any(self._followed)
        for tensor in batch.tensors:
            if not tensor.requires_grad and batch.is_batch_independent(tensor):
                self.provenance.add(tensor)
                continue
            if not tensor.requires_grad:
                self.provenance.table.entries.pop(id(tensor), None)
            if self._from_arguments is not None:
                self._from_arguments.put(tensor, True)

    def finish(self, output: Any) -> Intercepted:
        """Return what was seen since the last call."""
        for unsplit in self.totals.doubts.values():
            self.routes.doubt(unsplit)
        self.totals.clear()
        doubts = self.routes.finish(output)
        seen = Intercepted(self._uses, doubts, self._input_sizes, self._custom, self._hooked)
        self._uses, self._input_sizes, self._from_arguments = [], [], None
        self._custom, self._hooked = 0, False
        return seen

    def may_be_positions(self, ids: Tensor) -> bool:
        """Tell whether the shape of `ids`, whose origin is not known, leaves out the examples."""
        examples, lengths = self.batch_shape
        if examples == 1 or examples in ids.shape or self.routes.moved.get(ids):
            return False
        return all(size % examples or size in lengths for size in ids.shape)

    def tap(
        self, output: Tensor, formula: Formula, row_shape: tuple[int, ...], *saved: Tensor
    ) -> Tensor:
        """Record a use, and return `output` with a tap on it. `saved` share its `row_shape`."""
        size = output.numel()
        for tensor in saved:
            size += tensor.numel()
        use, listener = self._record(output, formula, row_shape, size)
        return apply_tap(output, self.token, (use, listener, saved))

    def tap_product(
        self, output: Tensor, formula: Formula, input: Tensor, weight: Tensor, transposed: bool
    ) -> Tensor:
        """Like `tap`, for a linear layer's `output` that has no graph yet. See `ProductTap`."""
        size = output.numel() + input.numel()
        use, listener = self._record(output, formula, output.shape[:-1], size)
        return apply_product_tap(input, self.token, (use, listener, output, weight, transposed))

    def _record(
        self, output: Tensor, formula: Formula, row_shape: tuple[int, ...], size: int
    ) -> tuple[ParamUse, Listener]:
        route = None
        if self._operands:
            arguments = self._from_arguments
            if arguments is not None and not arguments.holds_any(self._operands):
                self._constant.add(formula[:2])
            route = self.routes.of_use(output, self._operands) if row_shape else None
        if self.batch_independent or (self._constant and formula[:2] in self._constant):
            formula = formula._replace(may_be_crowded=True)
        use = ParamUse(
            *formula,
            row_shape,
            self.batch_independent,
            route,
            size,
            output.dtype,
            output.device,
            self._checkpointed,
            self._input_sizes,
        )
        self._uses.append(use)
        return use, self._on_gradient if self.listener is None else _refuse_recomputed

    # What a compiled graph needs to stand in for the interceptor. See Note [Compiled blocks].

    def taps_now(self) -> bool:
        """Tell whether the next operation would come here first, and go to its rule."""
        return self._tapping and torch_compat.innermost_mode() is self

    def observe(self, run: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Observed]:
        """Return the result of `run(*arguments)`, and what was seen of it."""
        first, totals = len(self._uses), self.totals.started()
        cut, shown = self.routes.exchange_flags(False, False)
        try:
            with self.routes.apart() as doubts:
                outputs = run(*arguments)
        finally:
            flags = self.routes.exchange_flags(cut, shown)
        self.routes.doubt(doubts)
        self.pass_through((), (), *flags)
        followed = bool(doubts) or self.totals.started() != totals
        with torch_compat.unwatched():
            followed |= self.follows_any(tensors_in((arguments, outputs)))
        return outputs, Observed(self._uses[first:], followed, *flags)

    def follows_any(self, tensors: Sequence[Tensor]) -> bool:
        """Tell whether any of these has a route, has rows that were picked, or is a total."""
        tables = [table for table in (*self._followed[:2], self._totals) if table]
        return any(id(tensor) in table for table in tables for tensor in tensors)

    def pass_through(
        self, inputs: Sequence[Tensor], outputs: Any, cuts_rows: bool, shows_python: bool
    ) -> None:
        """Take note of operations that ran unseen, and of which nothing else was to be seen."""
        cut, shown = self.routes.exchange_flags(False, False)
        cuts_rows |= any(id(tensor) in self._followed[2] for tensor in inputs)
        self.routes.exchange_flags(cut or cuts_rows, shown or shows_python)
        if self._from_arguments is not None and self._from_arguments.holds_any(inputs):
            for tensor in tensors_in(outputs):
                self._from_arguments.put(tensor, True)

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[ParamUse]]:
        """Collect the uses that arise here, which are no part of the forward."""
        before = self._uses, self._from_arguments
        self._uses, self._from_arguments = [], None
        try:
            yield self._uses
        finally:
            self._uses, self._from_arguments = before

    def note_checkpoint(self) -> bool:
        """Tell whether the backward will run this part of the forward again."""
        checkpointed = torch_compat.saved_tensors_hooks() is not None
        self.recomputes |= checkpointed
        return checkpointed

    def use_of(
        self, formula: Formula, output: Tensor, row_axes: int, size: int, checkpointed: bool
    ) -> ParamUse:
        rows, dtype, device = output.shape[:row_axes], output.dtype, output.device
        sizes = self._input_sizes
        return ParamUse(*formula, rows, False, None, size, dtype, device, checkpointed, sizes)

    def add_uses(self, uses: Sequence[ParamUse]) -> Listener:
        self._uses += uses
        return self._on_gradient if self.listener is None else _refuse_recomputed

    @dynamo_compat.never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run an operation. This is the host's inner loop, so the usual cases come first."""
        if _is_being_compiled():
            return run_traced(func, args, kwargs or {})
        if func in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        may_be_total = func in REDUCTIONS or self._totals or self._total_nodes
        if may_be_total and self.totals.open and self.totals.wants(func, args, kwargs or {}):
            return self.totals.run(func, args, kwargs or {})
        if not torch_compat.outside_autograd_functions():
            self._custom += 1
        if self._careful or (func in self._special and not self._is_ordinary(func, args)):
            return self._follow(func, args, kwargs or {})
        known, values = self._known, (*args, *kwargs.values()) if kwargs else args
        if known.isdisjoint(map(id, values)):
            first = args[0] if args else None
            if isinstance(first, Tensor) or _starts_with_data(first, known):
                return func(*args, **kwargs) if kwargs else func(*args)
            return self._follow(func, args, kwargs or {})
        has_data = has_parameter = False
        for value in values:
            if id(value) in known:
                has_parameter |= value.requires_grad
            elif not has_data:
                has_data = isinstance(value, Tensor)
        if not has_data:
            return self._follow(func, args, kwargs or {})
        if has_parameter and torch.is_grad_enabled():
            return self._run_on_traced(func, args, kwargs or {}, (), False)
        return func(*args, **kwargs) if kwargs else func(*args)

    def _is_ordinary(self, func: Any, args: Sequence[Any]) -> bool:
        """Tell whether a special operation casts data, slices it within rows, or is FSDP2's."""
        if not args or id(args[0]) in self._known:
            return False
        if func is Tensor.register_hook:
            return torch_compat.is_fsdps(args[-1])
        return keeps_first_axis(args[1]) if func is GET else READS.get(func) == 1

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run any operation, and enter what it does in the guard and in all tables."""
        if (check := self._guard.checks.get(func)) and not self._standardises_a_weight(func, args):
            check(*args, **kwargs)
        operands = operands_of(args, kwargs)[: READS.get(func)]
        origins = list(map(self.provenance.of, operands))
        independent = None not in origins
        if any(origin and origin.sources for origin in origins) and torch.is_grad_enabled():
            result = self._run_on_traced(func, args, kwargs, operands, independent)
        else:
            result = func(*args, **kwargs)
        if independent:
            self._mark_independent(func, args[0] if func is SET else result, operands)
        if func == GET_DATA:
            self._guard.watch_alias(args[0], result)
        elif func == _GET_NODE or func is Tensor.register_hook:
            self._hooked |= not torch_compat.is_fsdps(args[-1])
        if not independent or func is Tensor.tolist:  # an argument of lengths may pass for one
            self.routes.follow(func, result, operands, args, kwargs)
        if self._from_arguments is not None and self._from_arguments.holds_any(operands):
            for tensor in tensors_in(args[0] if func is SET else result):
                self._from_arguments.put(tensor, True)
        self._careful = self._from_arguments is not None or any(self._followed)
        return result

    def _standardises_a_weight(self, func: Any, args: Sequence[Any]) -> bool:
        return func is F.batch_norm and args[1] is None and self.provenance.of(args[0]) is not None

    def _run_on_traced(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        operands: Sequence[Tensor],
        independent: bool,
    ) -> Any:
        """Run an operation on a parameter. Only `_follow` has the need to list its `operands`."""
        if not self._tapping:
            return func(*args, **kwargs)
        if func is Tensor.register_hook and args[0].grad_fn and not torch_compat.is_fsdps(args[-1]):
            self.provenance.add(args[0])  # tracing it would take its gradient around the hook
        self._checkpointed = torch_compat.saved_tensors_hooks() is not None
        self.recomputes |= self._checkpointed
        self.batch_independent, self._operands = independent, operands
        sources = self.provenance.joint_sources(self._operands) if independent else ()
        self.derivable = bool(sources)
        try:
            rule = RULES.get(func)
            result = rule(self, func, *args, **kwargs) if rule else NotImplemented
            if result is not NotImplemented:
                return result
            if not independent and (body := torch_compat.python_body(func)):
                with self:  # such as attention, whose steps have rules
                    return body(*args, **kwargs)
            return self._derive(func, args, kwargs, operands or operands_of(args, kwargs), sources)
        except RuntimeError:
            for operand in operands_of(args, kwargs):
                if isinstance(operand, DTensor) and (trace := self.provenance.trace(operand)):
                    raise still_sharded(trace.names[0]) from None
            raise
        finally:
            self._operands = ()

    def _derive(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        operands: Sequence[Tensor],
        sources: tuple[Source, ...],
    ) -> Any:
        """Run an operation as it is, and trace its results to `sources`."""
        # The first operand with a gradient is all that a view or a copy reads, bar an index.
        origin = self.provenance.of(operands[0])
        if not sources and not (func in VIEWS and origin and origin.view):
            return func(*args, **kwargs)
        with torch_compat.saved_tensors_kept():  # tracing back must not set off a recomputation
            result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if not tensor.requires_grad or self.provenance.of(tensor):
                continue
            view = origin and origin.view and _view_of(tensor, func, operands[0], origin.view)
            if origin and view:
                self.provenance.add(tensor, origin.sources, view)
            elif sources:
                self.provenance.add(tensor, sources)
        return result

    def _mark_independent(self, func: Any, result: Any, operands: list[Tensor]) -> None:
        for tensor in tensors_in(result):
            unseen = func in FILLED_UNSEEN and not operands and tensor.dim()
            if not unseen and self.provenance.of(tensor) is None:
                self.provenance.add(tensor)

    def _on_gradient(self, use: ParamUse, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
        if self.listener is None:
            raise UnsupportedModelError(
                f"the loss reaches the {use} other than through the model's output; "
                "return every tensor that the loss needs from the model's forward"
            )
        if not self._intercepts_backward:
            return self.listener(use, gradient, saved)
        with torch_compat.unwatched():
            return self.listener(use, gradient, saved)


def _refuse_recomputed(use: ParamUse, *_: Any) -> bool:
    raise UnsupportedModelError(
        f"the {use} runs only during the backward, in a checkpoint with a backward of its own; "
        "use torch.utils.checkpoint"
    )


def _starts_with_data(value: Any, known: Container[int]) -> bool:
    """Tell whether the first entry of a list, such as `cat` takes, may hold examples."""
    if type(value) not in LISTS or not value:
        return False
    return isinstance(value[0], Tensor) and id(value[0]) not in known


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
