"""Products with a weight of more than two axes: `einsum`, and batches of matrix products."""

import string
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Materialized, PerExampleGrads
from fsdp_dp.clipping.rules.registry import as_autocast_would, rule_for
from fsdp_dp.precision.dtypes import widen


@rule_for(torch.einsum)
def einsum(context: RuleContext, op: Any, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return NotImplemented
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [  # of the axes for which each operand's ellipsis stands
        tensor.dim() - len(term.replace("...", "")) if "..." in term else 0
        for tensor, term in zip(operands, terms, strict=False)
    ]
    most = max(counts)
    terms = [
        term.replace("...", spare[most - count : most])
        for term, count in zip(terms, [*counts, most], strict=True)
    ]
    return _contract(context, lambda *pair: op(equation, *pair), terms, operands)


def batched_product(context: RuleContext, op: Any, first: Tensor, second: Tensor) -> Any:
    """Handle `first @ second`, where the weight is a stack of matrices."""
    if min(first.dim(), second.dim()) < 2:
        return NotImplemented
    stack = string.ascii_uppercase[: max(first.dim(), second.dim()) - 2]
    own = [stack[len(stack) + 2 - tensor.dim() :] for tensor in (first, second)]
    return _contract(context, op, [f"{own[0]}ij", f"{own[1]}jk", f"{stack}ik"], (first, second))


def _contract(context: RuleContext, op: Any, terms: list[str], operands: Any) -> Any:
    """Record a product whose operands and result have the axes that `terms` spell."""
    traces = [context.provenance.trace(operand) for operand in operands]
    index = int(traces[0] is None)
    trace, weight, input = traces[index], operands[index], operands[1 - index]
    if context.derivable or trace is None or any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    of_weight, of_input, of_output = terms[index], terms[1 - index], terms[2]
    sizes = dict(zip(of_input, input.shape, strict=True))
    own = dict(zip(of_weight, weight.shape, strict=True))
    # An axis of the weight that is broadcast is as good as none.
    kept = "".join(a for a in of_weight if own[a] > 1 or sizes.get(a, 1) == 1)
    rows = [axis for axis in of_output if axis in of_input and axis not in kept]
    if not rows or any(
        sizes.get(a, own[a]) != own[a] or a not in of_input + of_output for a in kept
    ):
        return NotImplemented

    input = as_autocast_would(input)
    output = op(*((input, weight.detach()) if index else (weight.detach(), input)))
    inner, outer = (rows + [a for a in term if a not in rows] for term in (of_input, of_output))
    equation = f"...{''.join(inner)},...{''.join(outer)}->...{kept}"

    def emit(gradient: Tensor, input: Tensor) -> PerExampleGrads:
        return trace.parts(
            Materialized(torch.einsum(equation, widen(input), widen(gradient)).clone())
        )

    output = output.permute([of_output.index(axis) for axis in outer])
    # The examples may also lie along an axis that the weight has, if that is a repeat of one.
    formula = Formula("contraction", trace.names, emit, may_be_crowded=True)
    saved = input.permute([of_input.index(axis) for axis in inner])
    output = context.tap(output, formula, output.shape[: len(rows)], saved)
    return output.permute([outer.index(axis) for axis in of_output])
