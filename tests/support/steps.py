"""Steps as users write them, sound and not, and a way to run one privately."""

import copy
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine
from fsdp_dp.optimizer import mechanism_behind
from tests.support import reference
from tests.support.pool import device
from tests.support.training import whole, wrap

WIDTH = 6


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH))


def table(size=11, seed=0):
    """Return records of features, targets, a mask of 1 to 6 entries and a label."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, size, WIDTH, generator=generator)
    lengths, labels = torch.randint(WIDTH, (2, size), generator=generator)
    return TensorDataset(x, y, (torch.arange(WIDTH) <= lengths[:, None]).long(), labels)


class Run:
    """A private model whose weights stay, with no noise. By default a draw is the whole data."""

    def __init__(self, data, model=network, strategy="single", batch_size=None, **options):
        loader = {key: options.pop(key) for key in ("collate_fn", "num_workers") if key in options}
        self.engine = PrivacyEngine(seed=0, accountant="rdp")
        model = wrap(model(), strategy)
        self.model, self.optimizer, *criterion, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(data, batch_size or len(data), **loader),
            **{"noise_multiplier": 0.0, "max_grad_norm": 1.0} | options,
        )
        self.criterion = next(iter(criterion), None)
        self.mechanism = mechanism_behind(self.optimizer)

    def batches(self):
        while True:
            for batch in self.loader:
                yield [tensor.to(device()) for tensor in batch]

    def train(self, loss, steps=1):
        """Return the clipped sum of the last step. Any warning of the engine's is an error."""
        batches = self.batches()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "This step is charged|The engine could not follow")
            while steps:
                self.optimizer.zero_grad()
                loss(self.model, *next(batches)).backward()
                self.optimizer.step()
                steps -= not self.optimizer.accumulating
        divisor = self.mechanism.plan.divisor
        return {name: whole(p.grad) * divisor for name, p in self.model.named_parameters()}

    @property
    def record(self):
        return self.engine.privacy_record(1e-5)


def gradients_alone(loss, data, model=network, collate=torch.utils.data.default_collate):
    """Return each record's gradient when the batch holds it alone, in float64."""
    model, found = model().double(), []
    for record in data:
        batch = [t.double() if t.is_floating_point() else t for t in collate([record])]
        model.zero_grad()
        loss(model, *batch).backward()
        found.append({name: p.grad.clone() for name, p in model.named_parameters()})
    return found


def distance(first, second):
    return reference.norm({name: first[name] - second[name] for name in first})


def teacher(x, norm=False):
    model = copy.deepcopy(_TEACHER[: 3 if norm else 2]).to(x)
    with torch.no_grad():
        return model(x)


_TEACHER = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.BatchNorm1d(WIDTH))


def places(x):
    return torch.arange(len(x), device=x.device)


def squares(m, x, y):
    return (m(x) - y) ** 2


def through_numpy(x, change=np.tanh):
    return torch.from_numpy(change(x.cpu().numpy())).to(x.device)


def logged(m, x, y, k, c):
    out = m(x)
    loss = F.cross_entropy(out, c)
    assert f"{loss:.3f} {loss.item()} {(out.argmax(1) == c).sum().item()} {out.std()} {k.sum()}"
    return loss / 2


def by_length(m, x, y, k, c):
    lengths, order = k.sum(1).sort(descending=True)
    return (squares(m, x[order], y[order]).sum(1) / lengths).mean()


def in_place(m, x, y, k, c):
    x /= 2
    x[:, :2] = y[:, :2]
    c -= 1
    total = torch.zeros((), device=x.device, dtype=x.dtype)
    total += F.cross_entropy(m(x), c + 1)
    return total


def one_by_one(m, x, y, k, c):
    out = m(x)
    return sum((out[i] - y[i])[: int(k[i].sum())].square().mean() for i in range(len(x))) / len(x)


def adversarial(m, x, y, k, c):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(m(x), c), x)
    return F.cross_entropy(m(x.detach() + 0.1 * slope.sign()), c)


def pseudo_labels(m, x, y, k, c):
    with torch.no_grad():
        sure, labels = m(y).softmax(1).max(1)
    return (F.cross_entropy(m(x), labels, reduction="none") * (sure > 0.2)).mean()


def pairs(m, x, y, k, c):
    chosen, rejected = m(torch.cat([x, y])).sum(1).chunk(2)
    return F.softplus(rejected - chosen).mean()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


# Each gives a record the gradient that it has alone.
SOUND = {
    "plain": lambda m, x, y, k, c: F.mse_loss(m(x), y),
    "cross entropy": lambda m, x, y, k, c: F.cross_entropy(m(x), c, label_smoothing=0.1),
    "picked by place": lambda m, x, y, k, c: -m(x).log_softmax(1)[places(x), c].mean(),
    "own masked mean": lambda m, x, y, k, c: ((squares(m, x, y) * k).sum(1) / k.sum(1)).mean(),
    "sum over len": lambda m, x, y, k, c: 0.3 * squares(m, x, y).sum() / len(x),
    "a weight over len": lambda m, x, y, k, c: squares(m, x, y).sum() * (0.3 / len(x)) / 4,
    "selected over len": lambda m, x, y, k, c: squares(m, x, y)[k.bool()].sum() / len(x),
    "weights over len": lambda m, x, y, k, c: (squares(m, x, y) * (k / len(x))).sum(),
    "batchmean": lambda m, x, y, k, c: F.kl_div(
        m(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean"
    ),
    "stabilised": lambda m, x, y, k, c: (lambda out: F.cross_entropy(out - out.max().detach(), c))(
        m(x)
    ),
    "own standardising": lambda m, x, y, k, c: F.mse_loss(m(x / x.std(1, keepdim=True)), y),
    "diagonal": lambda m, x, y, k, c: -(m(x) @ y.T).diagonal().mean(),
    "probabilities": lambda m, x, y, k, c: F.binary_cross_entropy(m(x).sigmoid(), y.sigmoid()),
    "two calls": lambda m, x, y, k, c: F.cosine_similarity(m(x), m(y)).mean(),
    "reversed": lambda m, x, y, k, c: F.mse_loss(m(x.flip(0)), y.flip(0)),
    "NumPy": lambda m, x, y, k, c: F.mse_loss(m(through_numpy(x)), y),
    "autograd function": lambda m, x, y, k, c: F.mse_loss(Reverse.apply(m(x)), y),
    "stacked views": lambda m, x, y, k, c: F.mse_loss(m(torch.cat([x, -x, y])), y.repeat(3, 1)),
    "interleaved views": lambda m, x, y, k, c: F.cross_entropy(
        m(torch.stack([x, y], 1).flatten(0, 1)), c.repeat_interleave(2)
    ),
    "pairs": pairs,
    "logged": logged,
    "by length": by_length,
    "in place": in_place,
    "one by one": one_by_one,
    "adversarial": adversarial,
    "pseudo labels": pseudo_labels,
}


def diffusion(m, x, y, k, c, draws=1):
    x = x.repeat_interleave(draws, 0)
    noise, time = torch.randn_like(x), torch.rand(len(x), 1, device=x.device)
    return F.mse_loss(m(time.sqrt() * x + (1 - time).sqrt() * noise), noise)


def resampled(m, x, y, k, c):
    views = torch.randint(1, 4, (len(x),), device=x.device)
    return F.mse_loss(m(x.repeat_interleave(views, 0)), y.repeat_interleave(views, 0))


def refilled(m, x, y, k, c):
    x[x > 1] = torch.rand_like(x[x > 1])
    return F.mse_loss(m(x), y)


RANDOM = {
    "refilled": refilled,
    "diffusion": diffusion,
    "several draws": lambda *batch: diffusion(*batch, draws=3),
    "dropout": lambda m, x, y, k, c: F.mse_loss(m(F.dropout(x)), torch.bernoulli(y.sigmoid())),
    "counts": lambda m, x, y, k, c: F.mse_loss(m(torch.poisson(9 * x.abs())), y),
    "real and fake": lambda m, x, y, k, c: (m(torch.randn_like(x)) - m(x)).sigmoid().mean(),
    "fakes in one call": lambda m, x, y, k, c: m(torch.cat([x, torch.randn_like(x)])).mean(),
    "unequal views": resampled,
}


def mixup(m, x, y, k, c, weight=0.7):
    order = torch.randperm(len(x), device=x.device)
    out = m(weight * x + (1 - weight) * x[order])
    return weight * F.cross_entropy(out, c) + (1 - weight) * F.cross_entropy(out, c[order])


def cutmix(m, x, y, k, c):
    x[:, :2] = x.roll(1, 0)[:, :2]
    return F.mse_loss(m(x), y)


def through_a_view(m, x, y, k, c):
    x[:, :2].sub_(x[:, :2].mean(0))
    return F.mse_loss(m(x), y)


def dice(m, x, y, k, c):
    chances = m(x).sigmoid()
    return 1 - 2 * (chances * k).sum() / (chances.sum() + k.sum())


def cox(m, x, y, k, c):
    risk = m(x)[:, 0][y[:, 0].argsort()]
    return (risk.logcumsumexp(0) - risk).mean()


def normalised_attack(m, x, y, k, c):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(m(x), c), x)
    return F.cross_entropy(m(x.detach() + slope / slope.norm()), c)


def mixed_and_copied(m, x, y, k, c):
    x, y = map(torch.autograd.Variable, (0.7 * x + 0.3 * x.flip(0), y))
    return F.mse_loss(m(x), y)


def over_their_count(m, x, y, k, c):
    selected = squares(m, x, y)[y > 0.5]
    return 0.5 * selected.sum() / len(selected)


def balanced(m, x, y, k, c):
    first, second = F.mse_loss(m(x), y), F.cross_entropy(m(x), c)
    return first + second * (first.item() / second.item())


def mask_beside_numpy(m, x, y, k, c):
    x = through_numpy(x)
    losses, mask = m(x) ** 2, x > 0
    return (losses * mask).sum() / mask.sum()


# By each, one record changes the gradients of the others. The values are parts of the errors.
UNSOUND = {
    "mixup": (mixup, "before the model"),
    "faint mixup": (lambda *batch: mixup(*batch, weight=0.9999), "before the model"),
    "mixed and copied": (mixed_and_copied, "before the model"),
    "centred, then NumPy": (
        lambda m, x, y, k, c: m(through_numpy(x - x.mean(0), np.copy)).mean(),
        "before the model",
    ),
    "cutmix": (cutmix, "before the model"),
    "through a view": (through_a_view, "before the model"),
    "standardised": (lambda m, x, y, k, c: squares(m, x / x.std(0), y).mean(), "before the model"),
    "by the largest": (lambda m, x, y, k, c: squares(m, x / x.max(), y).mean(), "before the model"),
    "by a number": (lambda m, x, y, k, c: m(x - x.mean().item()).mean(), "before the model"),
    "hardest": (lambda m, x, y, k, c: m(x[y[:, 0].topk(4)[1]]).mean(), "before the model"),
    "normalised attack": (normalised_attack, "before the model"),
    "teacher": (lambda m, x, y, k, c: F.mse_loss(m(x), teacher(x, norm=True)), "loss mixes"),
    "targets": (lambda m, x, y, k, c: F.mse_loss(m(x), y / y.std()), "loss mixes"),
    "rmse": (lambda m, x, y, k, c: F.mse_loss(m(x), y).sqrt(), "loss mixes"),
    "cox": (cox, "loss mixes"),
    "dice": (dice, "loss mixes"),
    "top-k": (lambda m, x, y, k, c: squares(m, x, y).mean(1).topk(4)[0].mean(), "loss mixes"),
    "masked mean": (lambda m, x, y, k, c: (squares(m, x, y) * k).sum() / k.sum(), "loss mixes"),
    "counted": (lambda m, x, y, k, c: (squares(m, x, y) * k).sum() / k.sum().item(), "loss mixes"),
    "counted, with eps": (
        lambda m, x, y, k, c: (squares(m, x, y) * k).sum() / (k.sum().item() + 1e-8),
        "loss mixes",
    ),
    "balanced": (balanced, "loss mixes"),
    "imputed": (
        lambda m, x, y, k, c: m(x.masked_fill(k == 0, x.mean().item())).mean(),
        "before the model",
    ),
    "by a root": (lambda m, x, y, k, c: m(x * x.var().item() ** -0.5).mean(), "before the model"),
    "selected": (lambda m, x, y, k, c: squares(m, x, y)[k.bool()].mean(), "loss mixes"),
    "ignored": (lambda m, x, y, k, c: F.cross_entropy(m(x), c, ignore_index=2), "loss mixes"),
    "class weights": (
        lambda m, x, y, k, c: F.cross_entropy(m(x), c, torch.arange(1.0, 7, device=x.device)),
        "loss mixes",
    ),
    "einsum": (
        lambda m, x, y, k, c: F.cross_entropy(torch.einsum("id,jd->ij", m(x), m(y)), places(x)),
        "loss mixes",
    ),
    "cosine": (
        lambda m, x, y, k, c: F.cross_entropy(F.cosine_similarity(m(x)[:, None], y, 2), places(x)),
        "loss mixes",
    ),
    "variance": (lambda m, x, y, k, c: m(x).var(0).mean(), "loss mixes"),
    "NumPy and rmse": (lambda m, x, y, k, c: m(through_numpy(x)).norm(), "loss mixes"),
    "NumPy and targets": (
        lambda m, x, y, k, c: F.mse_loss(m(through_numpy(x)), y - y.mean(0)),
        "loss mixes",
    ),
    "NumPy and a mask": (mask_beside_numpy, "loss mixes"),
    "other rows": (lambda m, x, y, k, c: F.mse_loss(m(x), m(y.roll(1, 0))), "different examples"),
    "sum": (lambda m, x, y, k, c: F.mse_loss(m(x), y, reduction="sum"), "not a mean"),
    "over their count": (over_their_count, "not a mean"),
    "over the nonzero": (
        lambda m, x, y, k, c: (squares(m, x, y) * (y > 0.5)).sum() / len((y > 0.5).nonzero()),
        "not a mean",
    ),
    "a transposed sum": (lambda m, x, y, k, c: (m(x).T * y.T).sum(), "not a mean"),
    "half a sum": (lambda m, x, y, k, c: 0.5 * squares(m, x, y).sum(), "not a mean"),
    "a sum beside": (lambda m, x, y, k, c: m(x).mean() + m(y).abs().sum(0).mean(), "not a mean"),
}
