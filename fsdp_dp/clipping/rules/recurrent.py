"""RNNs, GRUs and LSTMs. Their fused kernels hide each step's gradient, so they are unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.rules.registry import rule_for

_State = tuple[Tensor, ...]  # h, and an LSTM's c
# Takes the input's projection, the projection of h, and the state.
_Cell = Callable[[Tensor, Tensor, _State], _State]


def _lstm(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    input_gate, forget_gate, cell_gate, output_gate = (from_input + from_state).chunk(4, -1)
    c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    state_reset, state_update, state_new = from_state.chunk(3, -1)
    reset, update = (input_reset + state_reset).sigmoid(), (input_update + state_update).sigmoid()
    new = (input_new + reset * state_new).tanh()
    return (new + update * (state[0] - new),)


_KINDS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, _: ((from_input + from_state).tanh(),),
    "rnn_relu": lambda from_input, from_state, _: ((from_input + from_state).relu(),),
}
_LAYERS = {getattr(torch, name): cell for name, cell in _KINDS.items()}
_CELLS = {getattr(torch, f"{name}_cell"): cell for name, cell in _KINDS.items()}


@rule_for(*_CELLS)
def one_step(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 6:
        return NotImplemented
    input, state, w_input, w_state, b_input, b_state = args
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    with context.intercepting():
        projected = F.linear(input, w_input, b_input), F.linear(state[0], w_state, b_state)
        state = _CELLS[op](*projected, state)
    return state if len(state) > 1 else state[0]


@rule_for(*_LAYERS)
def layers(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 9:
        return NotImplemented
    if isinstance(args[3], bool):
        x, initial, weights, biased, depth, dropout, training, bidirectional, batch_first = args
        sizes = None
    else:  # a packed sequence
        x, steps, initial, weights, biased, depth, dropout, training, bidirectional = args
        sizes, batch_first = steps.tolist(), False
    initial = (initial,) if isinstance(initial, Tensor) else initial
    directions = 2 if bidirectional else 1
    each = len(weights) // (depth * directions)
    finals = []
    with context.intercepting():
        x = x.transpose(0, 1) if batch_first else x
        for layer in range(depth):
            x = F.dropout(x, dropout, training) if layer else x
            outputs = []
            for number in range(layer * directions, (layer + 1) * directions):
                own = list(weights[number * each : (number + 1) * each])
                if not biased:
                    own = [*own[:2], None, None, *own[2:]]
                start = tuple(tensor[number] for tensor in initial)
                output, final = _unroll(_LAYERS[op], x, sizes, start, own, number % directions == 1)
                outputs.append(output)
                finals.append(final)
            x = torch.cat(outputs, -1)
        x = x.transpose(0, 1) if batch_first else x
        return x, *(torch.stack(column) for column in zip(*finals, strict=True))


def _unroll(
    cell: _Cell,
    x: Tensor,
    sizes: list[int] | None,
    state: _State,
    weights: Sequence[Any],
    reverse: bool,
) -> tuple[Tensor, _State]:
    """Run one layer in one direction. Packed rows come in steps of these `sizes`."""
    w_input, w_state, b_input, b_state, *w_output = weights
    projected = F.linear(x, w_input, b_input)
    steps = projected.unbind() if sizes is None else projected.split(sizes)
    outputs = []
    for step in reversed(steps) if reverse else steps:
        count = len(step)
        running = state if sizes is None else tuple(tensor[:count] for tensor in state)
        h, *rest = cell(step, F.linear(running[0], w_state, b_state), running)
        running = (F.linear(h, w_output[0]) if w_output else h, *rest)
        outputs.append(running[0])
        if count < len(state[0]):  # the shorter sequences stand still
            pairs = zip(running, state, strict=True)
            running = tuple(torch.cat([new, old[count:]]) for new, old in pairs)
        state = running
    outputs = outputs[::-1] if reverse else outputs
    return torch.stack(outputs) if sizes is None else torch.cat(outputs), state
