"""What Dynamo traces in place of the interceptor's work. See Note [Compiled blocks]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp import torch_compat

_ATTENTION: Any = torch_compat.python_body(F.multi_head_attention_forward)


def run_traced(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func is F.multi_head_attention_forward:  # whose steps are sites
        return _ATTENTION(*args, **kwargs)
    if func is Tensor.unflatten:  # whose Python would break the graph
        return torch.unflatten(*args, **kwargs)
    return func(*args, **kwargs)
