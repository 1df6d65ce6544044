"""Watches the operations of a forward, and sends those on trainable parameters to their rules."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fsdp_dp import dynamo_compat, recompute_compat, torch_compat
from fsdp_dp.clipping.compiled.tracing import run_traced
from fsdp_dp.clipping.forward.batch import Batch, BatchShape
from fsdp_dp.clipping.forward.derived import mark_batch_independent, run_and_trace
from fsdp_dp.clipping.forward.indexing import GET, SET, keeps_first_axis
from fsdp_dp.clipping.forward.operations import LISTS, METADATA, READS, TAKE_LISTS, operands_of
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.forward.parameters import still_sharded
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.reductions import REDUCTIONS
from fsdp_dp.clipping.forward.routing import FOLLOWED_ALWAYS, Routes
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.forward.state_guard import StateGuard
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.clipping.forward.tap import Listener
from fsdp_dp.clipping.forward.totals import Totals
from fsdp_dp.clipping.rules import RULES
from fsdp_dp.operations import GET_DATA

_GET_NODE = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_is_being_compiled = torch.compiler.is_dynamo_compiling


class Intercepted(NamedTuple):
    """What the interceptor has seen of one forward."""

    uses: list[ParamUse]
    doubts: list[Tensor | bool]  # See Note [Routing].
    input_sizes: list[int]  # that of every use, for the caller to fill
    custom_operations: int  # those that ran inside autograd functions
    hooked: bool  # whether the user's code may have hooked a gradient


class Interceptor(TorchFunctionMode):
    """Active during the model's forward, and during its backward for checkpoints' recomputation."""

    def __init__(self, provenance: Provenance, guard: StateGuard, batch_first: bool) -> None:
        super().__init__()
        self.provenance, self.routes = provenance, Routes(provenance)
        self.totals = Totals(self, provenance, self.routes, batch_first)
        self.context = RuleContext(provenance, self.routes, self.active)
        self.recomputes = False  # whether a backward may run a part of the forward again
        self._guard = guard
        self._tapping = True
        self._custom_operations, self._hooked = 0, False
        self._follows_all = False  # as it must while rows, or the arguments, are being followed
        # The others' tables, which the inner loop reads without a call.
        self._known, self._followed = provenance.table.entries.keys(), self.routes.tables
        self._totals, self._total_nodes = self.totals.tables
        # These may matter even if no table holds an operand.
        self._special = {*guard.checks, *READS, *TAKE_LISTS, *FOLLOWED_ALWAYS}
        self._special |= {GET_DATA, _GET_NODE, Tensor.register_hook}

    @property
    def batch_shape(self) -> BatchShape:
        """Of the forward that is running or being recomputed."""
        return self.context.batch_shape

    @batch_shape.setter
    def batch_shape(self, batch_shape: BatchShape) -> None:
        self.context.batch_shape, self.routes.examples = batch_shape, batch_shape.examples

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with recompute_compat.repeatable_checkpoints(), self:
            yield

    @contextlib.contextmanager
    def listening(self, listener: Listener, intercepted: bool) -> Iterator[None]:
        """Send the taps' gradients to `listener`, which tells whether each flows on."""
        self.context.listener, self.context.backward_is_intercepted = listener, intercepted
        try:
            # A checkpoint must recompute the graph that its forward built.
            with self.active() if intercepted else recompute_compat.repeatable_checkpoints():
                yield
        finally:
            self.context.listener = None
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
        self.context.from_arguments = from_arguments = ByIdentity[bool]() if probed else None
        self._follows_all = probed or any(self._followed)
        for tensor in batch.tensors:
            if not tensor.requires_grad and batch.is_batch_independent(tensor):
                self.provenance.add(tensor)
                continue
            if not tensor.requires_grad:
                self.provenance.table.entries.pop(id(tensor), None)
            if from_arguments is not None:
                from_arguments.put(tensor, True)

    def finish(self, output: Any) -> Intercepted:
        """Return what was seen since the last call."""
        for unsplit in self.totals.doubts.values():
            self.routes.doubt(unsplit)
        self.totals.clear()
        doubts = self.routes.finish(output)
        context, custom = self.context, self._custom_operations
        seen = Intercepted(context.uses, doubts, context.input_sizes, custom, self._hooked)
        context.uses, context.input_sizes, context.from_arguments = [], [], None
        self._custom_operations, self._hooked = 0, False
        return seen

    def taps_now(self) -> bool:
        """Tell whether the next operation would come here first, and go to its rule."""
        return self._tapping and torch_compat.innermost_mode() is self

    def note_checkpoint(self) -> bool:
        """Tell whether the backward will run this part of the forward again."""
        checkpointed = torch_compat.saved_tensors_hooks() is not None
        self.recomputes |= checkpointed
        return checkpointed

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
            self._custom_operations += 1
        if self._follows_all or (func in self._special and not self._is_ordinary(func, args)):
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
            return self._run_on_parameter(func, args, kwargs or {}, (), False)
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
            result = self._run_on_parameter(func, args, kwargs, operands, independent)
        else:
            result = func(*args, **kwargs)
        written = args[0] if func is SET else result
        if independent:
            mark_batch_independent(self.provenance, func, written, operands)
        if func == GET_DATA:
            self._guard.watch_alias(args[0], result)
        elif func == _GET_NODE or func is Tensor.register_hook:
            self._hooked |= not torch_compat.is_fsdps(args[-1])
        if not independent or func is Tensor.tolist:  # an argument of lengths may pass for one
            self.routes.follow(func, result, operands, args, kwargs)
        follows_arguments = self.context.from_arguments is not None
        if follows_arguments:
            self.context.follow_arguments(operands, written)
        self._follows_all = follows_arguments or any(self._followed)
        return result

    def _standardises_a_weight(self, func: Any, args: Sequence[Any]) -> bool:
        return func is F.batch_norm and args[1] is None and self.provenance.of(args[0]) is not None

    def _run_on_parameter(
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
        context = self.context
        context.checkpointed = torch_compat.saved_tensors_hooks() is not None
        self.recomputes |= context.checkpointed
        context.batch_independent, context.operands = independent, operands
        sources = self.provenance.joint_sources(operands) if independent else ()
        context.derivable = bool(sources)
        try:
            rule = RULES.get(func)
            result = rule(context, func, *args, **kwargs) if rule else NotImplemented
            if result is not NotImplemented:
                return result
            if not independent and (body := torch_compat.python_body(func)):
                with self:  # such as attention, whose steps have rules
                    return body(*args, **kwargs)
            operands = operands or operands_of(args, kwargs)
            return run_and_trace(self.provenance, func, args, kwargs, operands, sources)
        except RuntimeError:
            for operand in operands_of(args, kwargs):
                if isinstance(operand, DTensor) and (trace := self.provenance.trace(operand)):
                    raise still_sharded(trace.names[0]) from None
            raise
        finally:
            context.operands = ()


def _starts_with_data(value: Any, known: Container[int]) -> bool:
    """Tell whether the first entry of a list, such as `cat` takes, may hold examples."""
    if type(value) not in LISTS or not value:
        return False
    return isinstance(value[0], Tensor) and id(value[0]) not in known
