"""The losses of direct preference optimisation and its relatives, each from one pair alone.

Their names and options are those of TRL's `DPOConfig`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGEST_EXPONENT = 80  # whose power fp32 holds


class Answers(NamedTuple):
    """The chosen or else the rejected answer of each pair."""

    ratio: Tensor  # the logarithm of its probability over that under the reference model
    score: Tensor  # the derivative of the f-divergence at that ratio
    tokens: Tensor
    mean_loss: Tensor  # the cross entropy of its tokens


def answer_losses(terms: Tensor, counted: Tensor, tail_weight: float | None) -> Tensor:
    """Return the sum of each row's `terms`. The rows hold all chosen answers and then the others.

    Tokens beyond the length of a pair's shorter answer get the `tail_weight`.
    """
    if tail_weight is None:
        return terms.sum(1)
    shorter = torch.minimum(*counted.sum(1).chunk(2)).repeat(2)
    return (terms * torch.where(counted.cumsum(1) > shorter[:, None], tail_weight, 1.0)).sum(1)


def scores(ratios: Tensor, args: Any) -> Tensor:
    return DIVERGENCES[args.f_divergence_type](ratios, args.f_alpha_divergence_coef - 1)


def pair_losses(chosen: Answers, rejected: Answers, args: Any) -> Tensor:
    """Return the weighted sum of the losses that `args` names."""
    weights = args.loss_weights or [1.0] * len(args.loss_type)
    named = zip(args.loss_type, weights, strict=True)
    first, *others = (weight * LOSSES[name](chosen, rejected, args) for name, weight in named)
    return sum(others, first)


def _alpha_score(ratios: Tensor, power: float) -> Tensor:
    if abs(power) < 1e-6:
        return ratios
    return (power * ratios).clamp(max=_LARGEST_EXPONENT).expm1() / power


def _margin(chosen: Answers, rejected: Answers, args: Any) -> Tensor:
    return args.beta * (chosen.score - rejected.score)


def _gap_per_token(chosen: Answers, rejected: Answers) -> Tensor:
    return chosen.score / chosen.tokens - rejected.score / rejected.tokens


def _robust(margin: Tensor, flipped: float) -> Tensor:
    return ((1 - flipped) * F.softplus(-margin) - flipped * F.softplus(margin)) / (1 - 2 * flipped)


def _exo(margin: Tensor, flipped: float) -> Tensor:
    """The divergence of the model's preference from the smoothed label."""
    sides = ((F.logsigmoid(margin), 1 - flipped), (F.logsigmoid(-margin), flipped))
    right, wrong = (log.exp() * (log - math.log(label)) for log, label in sides)
    return right + wrong


def _discopop(margin: Tensor, temperature: float) -> Tensor:
    return torch.lerp(F.softplus(-margin), (-margin).exp(), (margin / temperature).sigmoid())


def _udpo(margin: Tensor, flipped: float) -> Tensor:
    odds = flipped / (1 - flipped)
    wrong = F.logsigmoid(-margin) + (math.log(odds) if odds else -math.inf)
    return torch.logaddexp(F.logsigmoid(margin), wrong) * (odds**0.5 + 1) / (odds**0.5 - 1)


def _nca(good: Tensor, bad: Tensor) -> Tensor:
    return F.softplus(-good) + (F.softplus(good) + F.softplus(bad)) / 2


DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda ratios, _: ratios,
    "forward_kl": lambda ratios, _: -(-ratios).expm1(),
    "js_divergence": lambda ratios, _: F.logsigmoid(ratios) + math.log(2),
    "alpha_divergence": _alpha_score,
}

# Each takes the chosen answers, the rejected ones, and the arguments.
LOSSES: dict[str, Callable[[Answers, Answers, Any], Tensor]] = {
    "sigmoid": lambda c, r, a: F.softplus(-_margin(c, r, a)),
    "sigmoid_norm": lambda c, r, a: F.softplus(-a.beta * _gap_per_token(c, r)),
    "hinge": lambda c, r, a: (1 - _margin(c, r, a)).relu(),
    "ipo": lambda c, r, a: (_gap_per_token(c, r) - 0.5 / a.beta).square(),
    "robust": lambda c, r, a: _robust(_margin(c, r, a), a.label_smoothing),
    "exo_pair": lambda c, r, a: _exo(_margin(c, r, a), a.label_smoothing),
    "udpo": lambda c, r, a: _udpo(_margin(c, r, a), a.label_smoothing),
    "discopop": lambda c, r, a: _discopop(_margin(c, r, a), a.discopop_tau),
    "nca_pair": lambda c, r, a: _nca(a.beta * c.ratio, a.beta * r.ratio),
    "bco_pair": lambda c, r, a: F.softplus(-a.beta * c.ratio) + F.softplus(a.beta * r.ratio),
    "sppo_hard": lambda c, r, a: (c.ratio - 0.5 / a.beta) ** 2 + (r.ratio + 0.5 / a.beta) ** 2,
    "apo_zero": lambda c, r, a: (-a.beta * c.ratio).sigmoid() + (a.beta * r.ratio).sigmoid(),
    "apo_down": lambda c, r, a: (
        (a.beta * c.ratio).sigmoid() + (a.beta * (r.ratio - c.ratio)).sigmoid()
    ),
    "sft": lambda c, r, a: c.mean_loss,
}
