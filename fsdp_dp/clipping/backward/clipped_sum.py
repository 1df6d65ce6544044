"""From collected gradients to their norms, and from the norms to each example's clip factor."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fsdp_dp.clipping.backward.collector import Collector
from fsdp_dp.clipping.backward.set_aside import SetAside
from fsdp_dp.clipping.checks.planner import StepPlan
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.clipping.gradients.norms import ExampleNorms
from fsdp_dp.clipping.gradients.people import People
from fsdp_dp.clipping.gradients.per_parameter import ParameterGradients
from fsdp_dp.clipping.gradients.stacks import Collected
from fsdp_dp.clipping.styles import ClippingStyle
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.transfers import to_device


class ClippedSum:
    """The stages of Σ `scale` · gradient over one micro-batch's examples, each clipped by `style`.

    One example adds at most 1.001 · `style.bound`, whatever it holds. `general` has the gradients
    that the general path found. With `people`, each one's mean gradient counts as one example.
    """

    def __init__(
        self,
        plan: StepPlan,
        general: dict[str, ParameterGradients],
        parameters: Parameters,
        style: ClippingStyle,
        examples: int,
        people: People | None,
        scale: float,
        set_aside: SetAside,
        device: torch.device,
    ) -> None:
        self.plan, self.parameters, self.style, self.set_aside = plan, parameters, style, set_aside
        self._general, self._examples, self._people = general, examples, people
        self._scale, self._device = scale / people.divisors if people else scale, device
        self.count = len(people) if people else examples
        self.trainable = parameters.trainable()
        self.groups = style.groups(self.trainable)
        self._negligible = style.negligible(self.groups) / max(scale, 1e-30)
        self._half = any(use.dtype in HALF for use in plan.assignments)
        self.methods: dict[str, str] = {}
        self.votes: Tensor | None = None  # of a style that adapts its bound

    def collector(self, only: Sequence[str] | None = None) -> Collector:
        """Return a listener for one sweep, for all trainable parameters or `only` for these."""
        names = set(self.trainable if only is None else only).difference(self._general)
        plan, examples = self.plan, self._examples
        collector = Collector(
            names, plan.assignments, self.parameters, examples, self._people, plan.may_stack
        )
        collector.gradients.update(self._general)
        return collector

    def measure(
        self, groups: Sequence[Sequence[str]], collected: Collected
    ) -> tuple[ExampleNorms, Tensor]:
        """Return the norms in these groups of names, and which examples' can be used."""
        norms = ExampleNorms(
            collected, groups, self.count, self._device, self._negligible, self._half
        )
        self.methods.update(norms.methods())
        return norms, self.set_aside.refine(norms)

    def clip_factors(
        self,
        key: Hashable,
        norms: Tensor,
        usable: Tensor,
        bounds: Sequence[float] | None = None,
    ) -> Tensor:
        """Return what each gradient is multiplied by, (groups, B), under the groups' `bounds`.

        By default there is one group. `key` stands for the parameters.
        """
        admitted = self.set_aside.admit(key, usable)
        norms = self._scale * norms
        limits: Tensor | float = self.style.bound
        if bounds is not None:
            limits = to_device(bounds, torch.float64, self._device)[:, None]
        elif (votes := self.style.votes(norms)) is not None:
            self.votes = votes.where(admitted, 0).sum()
        return (self._scale * self.style.factors(norms, limits)).where(admitted, 0)
