"""Finds what the interceptor sees of a graph, so that a compiled run can stand in for that.

See Note [Compiled blocks].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.interceptor import Interceptor
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.trees import tensors_in


class Observed(NamedTuple):
    """What the interceptor has seen of one part of a forward."""

    uses: list[ParamUse]
    followed: bool  # whether it had routes or totals to follow
    cuts_rows: bool  # See Note [Routing].
    shows_python: bool


def observe(
    interceptor: Interceptor, run: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[Any, Observed]:
    """Return the result of `run(*arguments)`, and what was seen of it."""
    context, routes, totals = interceptor.context, interceptor.routes, interceptor.totals
    earlier_uses, earlier_totals = len(context.uses), totals.started()
    earlier_flags = routes.rows_were_cut, routes.python_saw_data
    routes.rows_were_cut = routes.python_saw_data = False
    try:
        with routes.separate_doubts() as doubts:
            outputs = run(*arguments)
        cuts_rows, shows_python = routes.rows_were_cut, routes.python_saw_data
    finally:
        routes.rows_were_cut, routes.python_saw_data = earlier_flags
    routes.doubt(doubts)
    routes.note_unseen((), cuts_rows, shows_python)
    followed = bool(doubts) or totals.started() != earlier_totals
    with torch_compat.unwatched():
        followed |= follows_any(interceptor, tensors_in((arguments, outputs)))
    return outputs, Observed(context.uses[earlier_uses:], followed, cuts_rows, shows_python)


def follows_any(interceptor: Interceptor, tensors: Sequence[Tensor]) -> bool:
    """Tell whether any of these has a route, has rows that were picked, or is a total."""
    (routed, moved, _), (totals, _) = interceptor.routes.tables, interceptor.totals.tables
    tables = [table for table in (routed, moved, totals) if table]
    return any(id(tensor) in table for table in tables for tensor in tensors)
