"""Models that return their own loss. Each takes features (B, T, 4) and labels (B, T)."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import Composed

CLASSES = 4


def batch(examples=6, length=4):
    """The examples have unequally many labels, and the second has none."""
    generator = torch.Generator().manual_seed(examples)
    x = torch.randn(examples, length, 4, generator=generator)
    y = torch.randint(CLASSES, (examples, length), generator=generator)
    y[::2, -1], y[1:2], y[::3, 1] = -100, -100, -100
    return x, y


def build(function):
    torch.manual_seed(0)
    parts = {"a": nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "b": nn.Linear(4, CLASSES)}
    model = Composed(function, **parts, log_variance=torch.tensor(0.3))
    model.register_buffer("class_weights", torch.tensor([1.0, 2.0, 0.5, 3.0]))
    return model


def returned(model, x, y, criterion=None):
    """Return the model's loss, which is zero and not 0/0 for a lone example with no label."""
    output = model(x, y)
    loss = getattr(output, "loss", output)
    if criterion is None and loss.isnan():
        return sum(0 * p.sum() for p in model.parameters())
    return loss


def logits(m, x):
    return m.b(m.a(x))


def cross_entropy(m, x, y, **options):
    return F.cross_entropy(logits(m, x).flatten(0, 1), y.flatten(), **options)


def terms(m, x, y):
    return F.cross_entropy(logits(m, x).transpose(1, 2), y, reduction="none")


def divergence(m, x):
    mean, log_variance = m.a(x).flatten(1).chunk(2, 1)
    return -0.5 * (1 + log_variance - mean.square() - log_variance.exp())


def vae_over_the_batch_size(m, x, y):
    error = F.binary_cross_entropy(logits(m, x).sigmoid(), x.sigmoid(), reduction="sum")
    return (error + 0.5 * divergence(m, x).sum()) / len(x)


def accumulated_in_place(m, x, y):
    total = x.new_zeros(())
    for step in logits(m, x).unbind(1):
        total += step.square().mean()
    total /= x.shape[1]
    return total


def learnt_weights(m, x, y):
    error = F.mse_loss(logits(m, x), x)
    return error * (-m.log_variance).exp() + m.log_variance + 0.1 * m.b.weight.square().sum()


def picked_rows(m, x, y):
    return F.cross_entropy(m.b(m.a(x)[y != -100]), y[y != -100])


def checkpointed(m, x, y):
    def loss(hidden, labels):
        scores = m.b(hidden)
        plain = F.cross_entropy(scores.transpose(1, 2), labels)
        smooth = F.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        return (plain + smooth) * scores.sigmoid().mean()

    return checkpoint(loss, m.a(x), y, use_reentrant=False)


def distilled(m, x, y):
    return F.kl_div(logits(m, x).log_softmax(2), x.softmax(2), reduction="batchmean")


def time_major_inside(m, x, y):
    scores, labels = logits(m, x.transpose(0, 1)).flatten(0, 1), y.T.flatten()
    return F.cross_entropy(scores, labels, reduction="sum") / (labels >= 0).sum()


SOUND = {
    "cross entropy": cross_entropy,
    "class weights": lambda m, x, y: cross_entropy(
        m, x, y, weight=m.class_weights, label_smoothing=0.1
    ),
    "masked mean": lambda m, x, y: (terms(m, x, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "clamped count": lambda m, x, y: terms(m, x, y).sum() / (y >= 0).sum().clamp(min=1),
    "count through Python": lambda m, x, y: terms(m, x, y).sum() / max((y >= 0).sum().item(), 1),
    "sum": lambda m, x, y: cross_entropy(m, x, y, reduction="sum"),
    "a sum over the batch size": vae_over_the_batch_size,
    "divided before the sum": lambda m, x, y: (terms(m, x, y) / len(x)).sum(),
    "times the reciprocal": lambda m, x, y: terms(m, x, y).sum() * (0.5 / y.numel()),
    "two stages": lambda m, x, y: F.l1_loss(logits(m, x), x) + divergence(m, x).mean(0).sum(),
    "stacked": lambda m, x, y: torch.stack([terms(m, x, y).mean(), m.a(x).norm()]).mean(),
    "root": lambda m, x, y: F.mse_loss(logits(m, x), x).sqrt().unsqueeze(0),
    "squeezed": lambda m, x, y: F.mse_loss(logits(m, x)[:, 0, :1].squeeze(), x[:, 0, 0].squeeze()),
    "in place": accumulated_in_place,
    "parameters in the loss": learnt_weights,
    "picked rows": picked_rows,
    "picked terms": lambda m, x, y: terms(m, x, y).masked_select(y >= 0).mean(),
    "checkpointed": checkpointed,
    "time-major inside": time_major_inside,
    "flat rows as wide as the batch": lambda m, x, y: logits(m, x).flatten(0, 1).square().mean(),
    "steps summed first": lambda m, x, y: terms(m, x, y).T.sum(0).square().mean(),
    "a loop over the examples": lambda m, x, y: (
        torch.stack([z.square().mean() for z in logits(m, x)]).sum() / len(x)
    ),
    "missing terms": lambda m, x, y: terms(m, x, y).masked_fill(y < 0, torch.nan).nanmean(),
    "batchmean": distilled,
}
