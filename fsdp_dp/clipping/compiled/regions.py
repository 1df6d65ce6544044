"""Decides how each call of a compiled block or function runs. See Note [Compiled blocks]."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fsdp_dp import dynamo_compat, torch_compat
from fsdp_dp.clipping.checks.schedule import STEPS_CHECKED, CheckSchedule
from fsdp_dp.clipping.compiled.calls import CompiledCalls
from fsdp_dp.clipping.compiled.graph import CompiledGraph
from fsdp_dp.clipping.compiled.rewrite import CannotCompile
from fsdp_dp.clipping.compiled.whole_model import CompiledBlocks
from fsdp_dp.clipping.forward.interceptor import Interceptor

_NAMED = 3  # blocks in a warning
_NO_GRAPH = "gives Dynamo no graph, and TORCH_LOGS=graph_breaks may tell why"
_MOST_GRAPHS = 16  # of one function. Dynamo runs further kinds of call eagerly.

# Dynamo keeps a graph for one back end. So that all blocks and models share it, there is one of
# ours for each of the user's, with Dynamo's callback for it, and it asks whose forward is running.
_callbacks: list[tuple[Any, Any]] = []
_running: list["Regions"] = []


@dataclass
class _Region:
    callback: Any
    source: str  # the name of what was compiled
    first_step: int  # in which it may run compiled
    last_step: float = float("inf")
    compiles: bool = True  # False once the back end has refused one of its graphs
    idle_in: int | None = None  # the step since which it has been offered to Dynamo in vain
    has_run: bool = False  # whether any of its graphs has


class Regions:
    """The results of `torch.compile` that one model's forward calls."""

    def __init__(self, model: nn.Module, interceptor: Interceptor, schedule: CheckSchedule) -> None:
        self._model, self._interceptor, self._schedule = model, interceptor, schedule
        self._blocks, self._blocks_are_asked_for = CompiledBlocks(model), False
        self.calls = CompiledCalls(interceptor, schedule, self.give_up)
        self._regions = weakref.WeakKeyDictionary[Any, _Region]()  # by the user's callback
        self.latest = _Region(None, "", 0)  # the one that was entered last
        self._to_report: dict[str, list[str]] = defaultdict(list)  # names, by reason

    def compile_blocks(self, options: Mapping[str, Any]) -> None:
        """Compile each block of the model with these `options` of `torch.compile`."""
        if not self._blocks_are_asked_for and not self._blocks.add(self._model, options):
            reason = "has no blocks, which are the entries of a ModuleList or a Sequential"
            self._to_report[reason].append(type(self._model).__name__)
        self._blocks_are_asked_for = True

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Let compiled code run only where the interceptor is active, and can be stood in for."""
        _running.append(self)
        try:
            with self._blocks.in_place(), dynamo_compat.callbacks_replaced(self._callback_for):
                yield
        finally:
            _running.pop()
        self._report()

    def _callback_for(self, users: Any) -> Any:
        """Return the callback for a region that is being entered, or None to run it eagerly."""
        if not self._interceptor.taps_now():
            return None
        step = self._schedule.step
        if (region := self._regions.get(users)) is None:
            region = self._regions[users] = self._new_region(users)
        if not region.first_step <= step <= region.last_step:
            return None
        if not region.has_run:
            region.idle_in = region.idle_in or step
            if step > region.idle_in:
                region.last_step = step - 1
                self._to_report[_NO_GRAPH].append(region.source)
                return None
        self.latest = region
        return region.callback

    def _new_region(self, users: Any) -> _Region:
        compiled, step = dynamo_compat.compiled_around_here(), self._schedule.step
        if compiled is None or self._blocks.add(compiled.module, compiled.options):
            return _Region(None, "", 0, last_step=-1)
        ours = _callback_around(dynamo_compat.backend_of(users))
        names = (name for name, module in self._model.named_modules() if module is compiled.module)
        source = next(names, "").replace("_orig_mod", "").strip(".") or compiled.name
        return _Region(ours, source, step + STEPS_CHECKED)

    def give_up(self, arguments: Sequence[Any], reason: str) -> None:
        """Run the region of a graph with these `arguments` eagerly from the next step on."""
        if self.latest.last_step > self._schedule.step:
            self.latest.last_step = self._schedule.step
            self._to_report[reason].append(self._module_with(arguments) or self.latest.source)

    def _module_with(self, arguments: Sequence[Any]) -> str:
        """Return the name of the innermost module that holds all parameters among `arguments`."""
        with torch_compat.unwatched():
            traces = list(filter(None, map(self._interceptor.provenance.trace, arguments)))
        paths = [trace.names[0].split(".")[:-1] for trace in traces if trace.is_parameter]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return ".".join(parts[0] for parts in shared if parts[0] != "_orig_mod")

    def _report(self) -> None:
        while self._to_report:
            reason, names = self._to_report.popitem()
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            warnings.warn(
                f"torch.compile has no effect on {', '.join(names[:_NAMED])}{more}: it {reason}. "
                "The gradients are exact. docs/models.md, under 'torch.compile', tells what can "
                "be compiled.",
                stacklevel=2,
            )


def _callback_around(backend: Any) -> Any:
    for other, callback in _callbacks:
        if other == backend:
            return callback
    ours = dynamo_compat.callback_for(
        functools.partial(_compile, backend), _may_compile, _MOST_GRAPHS
    )
    _callbacks.append((backend, ours))
    return ours


def _may_compile() -> bool:
    return _running[-1].latest.compiles


def _compile(backend: Any, module: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
    try:
        graph = CompiledGraph(module, arguments, backend)
    except CannotCompile as reason:
        _running[-1].give_up(arguments, str(reason))
        _running[-1].latest.compiles = False
        raise

    def run(*arguments: Any) -> Any:
        _running[-1].latest.has_run = True
        return _running[-1].calls.run(graph, arguments)

    return run
