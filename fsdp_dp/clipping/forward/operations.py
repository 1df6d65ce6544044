"""Sets of torch operations, as a `TorchFunctionMode` sees them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fsdp_dp.operations import getters, named

LISTS = (tuple, list)


def operands_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among an operation's arguments."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, LISTS):
            found += operands_of(value, {})
    return found


# They return no tensor.
METADATA = named("size dim numel is_floating_point is_contiguous stride __len__") | getters(
    "shape dtype device ndim requires_grad is_cuda is_nested layout"
)

# Their result has the first operand's values.
COPIES = named("to type_as type float double half bfloat16 contiguous clone")

# Where their result is a view, it shows no element twice.
VIEWS = getters("T mT") | named(
    "t transpose swapaxes permute movedim view view_as reshape flatten unflatten squeeze unsqueeze "
    "select narrow split split_with_sizes chunk unbind __getitem__"
)

# How many operands' values these read. The others give only a shape, a dtype or a device.
READS = {
    **dict.fromkeys(named("to type_as expand_as view_as"), 1),
    **dict.fromkeys(named("new_ones new_zeros new_full ones_like zeros_like full_like"), 0),
}

# They take no tensor, yet Python, a kernel or chance may fill their result with anything.
FILLED_UNSEEN = named("tensor as_tensor asarray empty empty_strided randperm randint")

# They have a rule, and may take a parameter in a list.
TAKE_LISTS = named("lstm gru rnn_tanh rnn_relu lstm_cell einsum")

# They show Python a tensor's values.
TO_PYTHON = named("item tolist numpy __array__ __bool__ __int__ __index__ __float__")
