"""The criterion that `make_private` returns."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_dp import check
from fsdp_dp.clipping.forward.call import Call, trace_to_model
from fsdp_dp.clipping.hooks import ModelHooks
from fsdp_dp.documents import Documents, document_sums, token_axis
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.sources import as_source
from fsdp_dp.following.tensor import plain
from fsdp_dp.precision.dtypes import widen
from fsdp_dp.trees import map_tensors, tensors_in

_WITH_CRITERION = ("ghost", "ghost_fsdp")
_WITHOUT_CRITERION = ("hooks", "functorch", "ew")


class PrivateCriterion:
    """Computes one loss per example, in fp32, from that example alone, and reduces over the batch.

    A stock mean divides by the labels that count in the whole batch, which would let one example
    scale the gradients of the others.
    """

    def __init__(
        self, criterion: Callable[..., Tensor], hooks: ModelHooks, loss_reduction: str
    ) -> None:
        self.original = criterion
        self._boundary, self._recorder = hooks.boundary, hooks.recorder
        self._loop = hooks.clipper.loop
        self._loss_reduction = loss_reduction

    def __call__(self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Tensor:
        """Return the mean (or sum) of the examples' losses, which is zero for an empty batch.

        `shape` is that of the logits before they were flattened, with the examples first.
        """
        args, kwargs = map_tensors(widen, (args, kwargs))
        given = tensors_in((args, kwargs))
        if not given:
            raise TypeError("the criterion got no tensor; call it as criterion(output, target)")
        if given[0].numel() == 0:
            # Zero, and still tied to the outputs: their backward must run on every rank.
            zero = torch.zeros((), device=given[0].device)
            return sum((t.flatten()[:0].sum() for t in given if t.requires_grad), zero)
        with torch.autocast(given[0].device.type, enabled=False):
            terms = self._unreduced(*args, **kwargs)
        self._refuse_broadcast(terms, given)
        call = trace_to_model(terms)
        if not self._recorder.axes.batch_first:
            count = call.examples if call else self._recorder.latest_shape[:1].numel()
            turn, native = self._recorder.axes.of("losses", terms, count), terms.shape
            shape = None
            terms, args, kwargs = map_tensors(
                lambda t: turn.forth(t) if t.shape == native else t, (terms, args, kwargs)
            )
        if call and call.documents and self._runs_over_tokens(terms, call.documents):
            examples = call.examples
            losses = self._of_documents(terms, call.documents, args, kwargs)
        elif examples := self._count_examples(terms, shape, call):
            losses = self._of_rows(terms, examples, args, kwargs)
        else:
            return terms.sum()
        if call is None:
            return losses.mean() if self._loss_reduction == "mean" else losses.sum()
        # A loss that is not finite may have a finite gradient, which must not count either.
        non_finite = ~losses.isfinite()
        losses = losses * torch.where(non_finite, torch.nan, 1.0)
        if examples == call.examples:
            call.non_finite.append(plain(non_finite))
        if self._loss_reduction == "sum":
            return losses.sum()
        times = call.examples // examples  # the rows that each loss stands for
        return self._boundary.mean(losses.repeat(times) if times > 1 else losses, call)

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def _unreduced(self, *args: Any, **kwargs: Any) -> Tensor:
        criterion: Any = self.original
        if hasattr(criterion, "reduction"):
            criterion = copy.copy(criterion)
            criterion.reduction = "none"
            if isinstance(criterion, nn.Module) and type(criterion).__module__.startswith("torch."):
                return torch.atleast_1d(criterion(*args, **kwargs))  # one example, squeezed
        terms = criterion(*args, **kwargs)
        if not isinstance(terms, Tensor) or terms.dim() == 0:
            got = "a scalar" if isinstance(terms, Tensor) else f"a {type(terms).__name__}"
            raise ValueError(
                f"the criterion must return a tensor with one loss per example, got {got}; pass "
                "a torch.nn loss, or a function that uses reduction='none'"
            )
        return terms

    def _refuse_broadcast(self, terms: Tensor, given: list[Tensor]) -> None:
        """Raise if each output met other examples' targets, which no gradient would show."""
        dims = [tensor.dim() for tensor in given]
        elementwise = hasattr(self.original, "reduction") and len(given) == 2
        misaligned = elementwise and 0 < min(dims) < max(dims) == terms.dim()
        if misaligned or terms.numel() > max(tensor.numel() for tensor in given):
            raise UnsupportedModelError(
                f"the criterion broadcast {' and '.join(str(tuple(t.shape)) for t in given)} to "
                f"{tuple(terms.shape)}, which compares examples with each other's targets; give "
                "the output and the target the same shape"
            )

    def _count_examples(self, terms: Tensor, shape: Sequence[int] | None, call: Call | None) -> int:
        stated = len(terms) if shape is None else shape[0]
        if call is None:  # an evaluation, whose value should agree with the training loss
            if shape is None and len(self._recorder.latest_shape) > 2:
                examples, length = self._recorder.latest_shape[:2]
                if stated in (examples * length, examples * (length - 1)):  # flattened tokens
                    return examples
            return stated
        examples = call.examples
        if stated < examples:  # as with pairs that were concatenated
            examples = self._loop.examples_in(call)
        if (shape is not None and stated != examples) or len(terms) % max(examples, 1):
            raise UnsupportedModelError(
                f"the criterion has {stated} examples, but the model's call had {examples}; "
                "keep one row per example in the model's input and in the loss. Mask with "
                "ignore_index instead of selecting rows"
            )
        return examples

    def _of_rows(self, terms: Tensor, examples: int, args: Any, kwargs: Any) -> Tensor:
        rows, divisors = terms.reshape(examples, -1), self._divisors(terms, examples, args, kwargs)
        if divisors is None and (counted := self._counted(args, kwargs)) is not None:
            divisors = counted.reshape(examples, -1).sum(1).clamp(min=1)
        if type(divisors) is Tensor and type(rows) is not Tensor:
            as_source(divisors, ~0)  # so that the checks replace them with the examples
        return rows.mean(1) if divisors is None else rows.sum(1) / divisors

    def _runs_over_tokens(self, terms: Tensor, documents: Documents) -> bool:
        return terms.shape != (documents.count,) and token_axis(terms.shape, documents) is not None

    def _of_documents(self, terms: Tensor, documents: Documents, args: Any, kwargs: Any) -> Tensor:
        """Like `_of_rows`, for the tokens of a packed row."""
        sums = document_sums(terms, documents)
        if getattr(self.original, "reduction", None) == "batchmean":  # over the first axis
            firsts = torch.ones_like(terms.reshape(len(terms), -1)[:, 0])
            return sums / document_sums(firsts, documents).clamp(min=1) if len(terms) > 1 else sums
        if self._divisors(terms, documents.count, args, kwargs) is not None:
            return sums
        counted = self._counted(args, kwargs)
        counted = torch.ones_like(terms, dtype=torch.bool) if counted is None else counted
        return sums / document_sums(counted, documents).clamp(min=1)

    def _divisors(self, terms: Tensor, examples: int, args: Any, kwargs: Any) -> Any:
        """Return what the criterion's reduction would divide each example by. None is a mean."""
        reduction = getattr(self.original, "reduction", "none")
        if reduction == "sum" or (reduction == "none" and self._loss_reduction == "sum"):
            return 1
        if reduction == "batchmean":
            return len(terms) // examples
        if isinstance(self.original, nn.CTCLoss):
            lengths = kwargs["target_lengths"] if "target_lengths" in kwargs else args[3]
            return torch.as_tensor(lengths, device=terms.device).clamp(min=1)
        return None

    def _counted(self, args: Any, kwargs: Any) -> Tensor | None:
        """Return which labels a mean counts, unless all."""
        ignored = getattr(self.original, "ignore_index", None)
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        if ignored is not None and isinstance(target, Tensor) and not target.is_floating_point():
            return target != ignored
        return None


def criterion_to_return(
    criterion: Callable[..., Tensor] | None, mode: str | None
) -> Callable[..., Tensor] | None:
    """Return the loss that `make_private` wraps, as Opacus' `grad_sample_mode` has it."""
    if mode is not None:
        check.choice("grad_sample_mode", mode, _WITH_CRITERION + _WITHOUT_CRITERION)
    if mode in _WITHOUT_CRITERION:
        return None
    if criterion is None:
        return nn.CrossEntropyLoss() if mode in _WITH_CRITERION else None
    if isinstance(criterion, type) or not callable(criterion):
        raise TypeError(
            f"criterion must be a loss such as nn.CrossEntropyLoss(), got {criterion!r}"
        )
    return criterion.original if isinstance(criterion, PrivateCriterion) else criterion
