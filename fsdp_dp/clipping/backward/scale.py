"""The factor between the gradient that reaches the model and each example's own.

Note [Rounding and the mean]
A mean gives each example 1/n of its gradient, and n depends on the draw. Rounded to half precision,
or overflowing in it, every example's gradient would then change when one example is added. So
before they are rounded, gradients are turned into those of a sum over the public batch size.
"""

from collections.abc import Sequence

from torch import Tensor

from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.precision.loss_scale import LossScale
from fsdp_dp.privacy.plan import Plan


class GradientScale:
    """Knows all that multiplies a loss: its mean, a framework's divisor and the loss scale."""

    def __init__(self, plan: Plan, loss_scale: LossScale | None, plain_loss: bool) -> None:
        self.batch_size, self.mean = plan.batch_size, plan.loss_reduction == "mean"
        self.loss_divisor = 1  # by which a framework divides each loss, to accumulate
        self._loss_scale = loss_scale  # of the precision setting
        self._plain_loss = plain_loss  # no criterion sees to the note above

    def share(self, call: Call) -> float | None:
        """Return n over the public batch size, if the note above applies to `call`."""
        applies = self.mean and not call.dtypes.isdisjoint(HALF)
        return call.examples / self.batch_size if applies else None

    def needs_wide_outputs(self, call: Call) -> bool:
        """Tell whether the outputs' gradients must arrive in fp32, to be scaled before rounding."""
        return self._loss_scale is not None or (self._plain_loss and self.share(call) is not None)

    def apply_(self, calls: Sequence[Call], gradients: list[Tensor]) -> float:
        """Apply the loss scale unless a scaler has. Return what makes `gradients` the examples'."""
        loss_scale = next((call.loss_scale for call in calls if call.loss_scale), None)
        if loss_scale is None and self._loss_scale is not None:
            loss_scale = self._loss_scale.value
            gradients[:] = [gradient * loss_scale for gradient in gradients]
        if len(rescaled := {self.share(call) is not None for call in calls}) > 1:
            raise UnsupportedModelError(
                "one loss depends on calls of the model in half and in full precision; "
                "run them alike"
            )
        divided_by = self.batch_size if True in rescaled else calls[0].examples if self.mean else 1
        return divided_by * (self.loss_divisor / (loss_scale or 1))
