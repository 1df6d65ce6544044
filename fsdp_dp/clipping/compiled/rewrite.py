"""Rewrites Dynamo's graph so that its backward returns the records. See Note [Compiled blocks]."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from fsdp_dp import dynamo_compat
from fsdp_dp.clipping.compiled.marker import mark
from fsdp_dp.clipping.compiled.sites import (
    ELEMENTWISE,
    IN_PLACE,
    INPUT,
    LAYERS,
    PREPARING,
    Layer,
    Site,
    Weight,
    operation_of,
)
from fsdp_dp.clipping.forward.operations import READS
from fsdp_dp.trees import tensors_in


class CannotCompile(Exception):
    """Says why a graph cannot run compiled, in words that follow "it"."""


class Blank(NamedTuple):
    shape: tuple[Any, ...]  # which may be symbolic
    dtype: torch.dtype
    device: torch.device


class Rewritten:
    """`module` takes the graph's arguments with the parameters detached, and then the `blanks`.

    `prepare` takes the arguments as they are, and returns what the `sites` use of the parameters.
    """

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.sites: list[Site] = []
        self.blanks: list[Blank] = []
        self._preparing, self._weights = fx.Graph(), dict[fx.Node, int]()
        inputs = module.graph.find_nodes(op="placeholder")
        copies = [self._preparing.placeholder(node.name) for node in inputs]
        self._behind = {copy: frozenset([index]) for index, copy in enumerate(copies)}
        parameters = [
            copy if type(argument) is nn.Parameter else None
            for copy, argument in zip(copies, arguments, strict=True)
        ]
        self.module = _Copier(self, module, parameters, checkpointed=False).module()
        self._preparing.output(tuple(self._weights))
        self._preparing.eliminate_dead_code()
        self.prepare = fx.GraphModule({}, self._preparing).forward

    def prepared(self, node: fx.Node, known: dict[fx.Node, fx.Node]) -> fx.Node:
        copy = self._preparing.node_copy(node, known.__getitem__)
        self._behind[copy] = self.behind(copy.all_input_nodes)
        return copy

    def behind(self, prepared: Sequence[fx.Node]) -> frozenset[int]:
        """Return the places of the arguments from which these are prepared."""
        return frozenset[int]().union(*(self._behind[node] for node in prepared))

    def weight(self, prepared: fx.Node) -> Weight:
        return Weight(self._weights.setdefault(prepared, len(self._weights)))


class _Copier:
    """Copies one graph, Dynamo's own or a checkpoint's in it, with a mark at each site."""

    def __init__(
        self,
        whole: Rewritten,
        module: fx.GraphModule,
        parameters: Sequence[fx.Node | None],
        checkpointed: bool,
    ) -> None:
        self._whole, self._source, self._checkpointed = whole, module, checkpointed
        self._graph, self._copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self._attributes: dict[str, Any] = {}
        inputs = module.graph.find_nodes(op="placeholder")
        # For the parameters, and what is prepared from them: the same node in `whole.prepare`.
        self._prepared = {n: p for n, p in zip(inputs, parameters, strict=True) if p is not None}
        for node in inputs:
            self._copies[node] = self._graph.placeholder(node.name)
        self._last_input = self._copies[inputs[-1]] if inputs else None
        for node in module.graph.nodes:
            if node.op != "placeholder":
                self._copies[node] = self._copy(node)

    def module(self) -> fx.GraphModule:
        module = fx.GraphModule(self._attributes, self._graph)
        module.meta.update(self._source.meta)
        return module

    def _copy(self, node: fx.Node) -> fx.Node:
        operation = operation_of(node)
        if node.op == "get_attr":
            self._attributes[str(node.target)] = operator.attrgetter(str(node.target))(self._source)
        if node.target is dynamo_compat.CHECKPOINT:
            return self._copy_checkpoint(node)
        if node.op == "call_module" or dynamo_compat.hides_python(node.target):
            custom = "autograd_function" in _name(node)
            raise CannotCompile(f"calls {'a torch.autograd.Function' if custom else _name(node)}")
        read = node.all_input_nodes[: READS.get(operation)]
        trained = [operand for operand in read if self._is_trained(operand)]
        if not trained or _takes_no_gradient(node):
            return self._as_it_is(node)
        if operation in PREPARING and all(n in self._prepared for n in node.all_input_nodes):
            self._prepared[node] = self._whole.prepared(node, self._prepared)
            return self._as_it_is(node)
        if operation in LAYERS:
            return self._copy_layer(node, operation, LAYERS[operation])
        if operation in ELEMENTWISE or (operation in IN_PLACE and node.args[0] not in trained):
            return self._copy_broadcast(node)
        raise _no_site(node)

    def _as_it_is(self, node: fx.Node) -> fx.Node:
        return self._graph.node_copy(node, self._copies.__getitem__)

    def _is_trained(self, value: Any) -> bool:
        if not isinstance(value, fx.Node) or value not in self._prepared:
            return False
        return any(tensor.requires_grad for tensor in tensors_in(_example(value)))

    def _copy_checkpoint(self, node: fx.Node) -> fx.Node:
        name, *operands = node.args
        assert isinstance(name, fx.Node)
        first, parameters = len(self._whole.blanks), [self._prepared.get(n) for n in operands]  # type: ignore[arg-type]
        body = _Copier(self._whole, self._attributes[str(name.target)], parameters, True)
        self._attributes[f"{node.name}_marked"] = body.module()
        blanks = [self._input_for(index) for index in range(first, len(self._whole.blanks))]
        marked, copy = self._graph.get_attr(f"{node.name}_marked"), self._as_it_is(node)
        copy.args = (marked, *copy.args[1:], *blanks)
        return copy

    def _copy_layer(self, node: fx.Node, operation: Any, layer: Layer) -> fx.Node:
        given: dict[str, Any] = dict(zip(layer.arguments, node.args, strict=False)) | node.kwargs
        data, weight, bias = (given.get(name) for name in ("input", "weight", "bias"))
        if not isinstance(data, fx.Node) or data in self._prepared:
            raise _no_site(node)
        output, input, axes = _example(node), _example(data), layer.weight_axes
        if axes and (weight is None or _example(weight).dim() != axes or input.dim() < axes):
            raise _no_site(node)
        trained = [operand for operand in (weight, bias) if self._is_trained(operand)]
        if len(trained) != sum(map(self._is_trained, node.all_input_nodes)):
            raise _no_site(node)
        kept, dtype = self._copies[data], output.dtype if axes else input.dtype
        if dtype != input.dtype:
            kept = self._graph.call_method("to", (kept, dtype))
        copy = self._as_it_is(node)
        copy.replace_input_with(self._copies[data], kept)
        gradient, blank = self._new_blank(output.shape, output)
        sources = [self._prepared[operand] for operand in trained]
        saved, saved_blank = None, None
        if weight in trained:
            saved, saved_blank = self._new_blank(input.shape, input, dtype)

        def stand_in(operand: fx.Node) -> Any:
            if saved is None or (operand is not data and operand not in self._prepared):
                raise _no_site(node)
            return INPUT if operand is data else self._whole.weight(self._prepared[operand])

        prepared: Any = None
        if any(source.op != "placeholder" for source in sources):
            prepared = fx.map_arg((node.args, node.kwargs), stand_in)
        self._add_site(operation, sources, prepared, gradient, saved)
        saved_input = None if saved_blank is None else kept
        return self._graph.call_function(mark, (copy, blank, saved_input, saved_blank))

    def _copy_broadcast(self, node: fx.Node) -> fx.Node:
        output = _example(node)
        if any(map(self._is_trained, node.kwargs.values())):
            raise _no_site(node)
        args = list(fx.map_arg(node.args, self._copies.__getitem__))
        for place, operand in enumerate(node.args):
            if not self._is_trained(operand):
                continue
            assert isinstance(operand, fx.Node)
            source = self._prepared[operand]
            gradient, blank = self._new_blank(output.shape, _example(operand))
            spread = self._graph.call_method("expand_as", (self._copies[operand], blank))
            args[place] = self._graph.call_function(mark, (spread, blank, None, None))
            prepared: Any = None
            if source.op != "placeholder":
                prepared = (self._whole.weight(source),), {}
            self._add_site(None, [source], prepared, gradient, None)
        copy = self._as_it_is(node)
        copy.args = tuple(args)
        # An operand of no dimensions has less say in the result's dtype before it expands.
        return self._graph.call_method("to", (copy, output.dtype))

    def _add_site(
        self, op: Any, sources: list[fx.Node], prepared: Any, gradient: int, saved: int | None
    ) -> None:
        parameters = self._whole.behind(sources)
        site = Site(op, parameters, prepared, gradient, saved, self._checkpointed)
        self._whole.sites.append(site)

    def _new_blank(
        self, shape: Sequence[Any], like: Tensor, dtype: torch.dtype | None = None
    ) -> tuple[int, fx.Node]:
        self._whole.blanks.append(Blank(tuple(shape), dtype or like.dtype, like.device))
        index = len(self._whole.blanks) - 1
        return index, self._input_for(index)

    def _input_for(self, blank: int) -> fx.Node:
        with self._graph.inserting_after(self._last_input):
            self._last_input = self._graph.placeholder(f"blank_{blank}")
        return self._last_input


def stepwise(module: fx.GraphModule) -> Callable[..., Any]:
    """Return a function that runs the graph one operation at a time, as the user's code would."""
    graph, attributes = fx.Graph(), dict[str, Any]()
    opened = graph.placeholder("opened")
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op == "get_attr":
            attributes[node.target] = operator.attrgetter(node.target)(module)
        elif node.target is dynamo_compat.CHECKPOINT:
            node.target, node.kwargs = _checkpoint, {}
            body = attributes[node.args[0].target]
            attributes[node.args[0].target] = _Stepwise(stepwise(body))
        elif node.target is dynamo_compat.ENTER_AUTOCAST:
            node.target, node.args = _enter_autocast, (opened, *node.args)
        elif node.target is dynamo_compat.EXIT_AUTOCAST:
            node.target = _exit_autocast
    forward = fx.GraphModule(attributes, graph).forward

    def run(*arguments: Any) -> Any:
        # A graph has no `finally`, and a checkpoint's recomputation ends with an exception.
        opened: list[ExitStack] = []
        try:
            return forward(opened, *arguments)
        except BaseException:
            for context in reversed(opened):
                context.close()
            raise

    return run


def _enter_autocast(opened: list[ExitStack], *options: Any) -> ExitStack:
    context = ExitStack()
    context.callback(dynamo_compat.EXIT_AUTOCAST, dynamo_compat.ENTER_AUTOCAST(*options))
    opened.append(context)
    return context


def _exit_autocast(context: ExitStack) -> None:
    context.close()


class _Stepwise(nn.Module):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = run


def _checkpoint(body: nn.Module, *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _takes_no_gradient(node: fx.Node) -> bool:
    """Tell whether `node` only asks for a size, say, or runs under `no_grad`."""
    result = _example(node)
    return result is not None and not any(tensor.requires_grad for tensor in tensors_in(result))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _no_site(node: fx.Node) -> CannotCompile:
    if node.op == "output":
        return CannotCompile("returns a trained parameter, or a function of parameters alone")
    return CannotCompile(f"gives a trained parameter to {_name(node)}")
