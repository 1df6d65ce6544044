"""Sets of torch operations, as a tensor subclass sees them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.operations import getters, named

SIZES = named("size numel nelement __len__") | getters("shape")

# They read no value, and return no tensor that is made of one.
IGNORED = named(
    "dim is_floating_point is_complex is_contiguous stride requires_grad_ retain_grad "
    "register_hook untyped_storage data_ptr record_stream __hash__"
) | getters("dtype device ndim requires_grad is_cuda is_cpu is_nested layout grad_fn is_leaf _base")

# They read only the shape, the dtype or the device of all operands, or of all but the first.
READ_NONE = named(
    "ones_like zeros_like full_like empty_like rand_like randn_like randint_like "
    "new new_ones new_zeros new_full new_empty new_tensor"
)
READ_FIRST = named("to type_as expand_as view_as reshape_as")
OVERWRITE = named("copy_ zero_ fill_ normal_ uniform_ random_")

TO_NUMBER = named("item __float__ __int__")
TO_ARRAY = named("tolist numpy __array__ __dlpack__")
BACKWARD = Tensor.backward
BACKWARDS = frozenset([BACKWARD, torch.autograd.backward])
GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

ARITHMETIC = named(
    "add add_ sub sub_ mul mul_ div div_ true_divide pow __pow__ __rsub__ __rdiv__ __rtruediv__ "
    "__truediv__ __itruediv__ clamp clamp_ clip gt ge lt le __gt__ __ge__ __lt__ __le__ "
    "nan_to_num nan_to_num_ masked_fill masked_fill_ where"
)
SORTS = named("sort argsort")
PRODUCTS = named("matmul mm bmm addmm __matmul__") | {F.linear}
LIKELIHOODS = frozenset([F.cross_entropy, F.nll_loss])

# How many random numbers these take depends on the data, so one row shifts the others' draws.
REJECTION_SAMPLERS = named("poisson binomial _standard_gamma _sample_dirichlet") | {F.rrelu}

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITE = frozenset(["__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())])


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor that an operation changes in place, if there is one."""
    name = getattr(func, "__name__", "")
    in_place = name in _WRITE or (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace")
    target = args[0] if in_place and args else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def gathers(func: Any) -> bool:
    """Tell whether a collective writes all ranks' tensors into its first argument."""
    return getattr(func, "__name__", "") in ("all_gather", "all_gather_into_tensor")


def communicates(func: Any) -> bool:
    """Tell whether this is a collective, which one rank must not repeat."""
    home = getattr(func, "__module__", None) or ""
    return home.startswith("torch.distributed") or "c10d" in home
