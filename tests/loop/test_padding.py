"""A record's gradient does not depend on how far it is padded, or the step is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from fsdp_dp import UnsupportedModelError, language_model_loss
from tests.support import reference, steps
from tests.support.steps import Run


class Tagger(nn.Module):
    """Reads each token with the one before, or pools them all."""

    def __init__(self, positions=False, pooling=None):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.positions, self.pooling = positions, pooling

    def forward(self, ids, mask):
        states = self.tokens(ids)
        if self.positions:
            states = states * torch.arange(1, ids.shape[1] + 1, device=ids.device)[:, None]
        if self.pooling == "masked":
            return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        return self.head(states.mean(1) if self.pooling else states)


def texts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 20, (n,), generator=generator) for n in (5, 3, 12, 4, 7, 3, 9, 6, 5)]


def padder(side="right", width=None):
    def collate(records):
        ids = pad_sequence(records, batch_first=True, padding_side=side)
        if width:
            ids = F.pad(ids, (width - ids.shape[1], 0))
        return ids, (ids != 0).long()

    return collate


def token_losses(m, ids, mask):
    rows, length = ids.shape
    logits = m(ids, mask).reshape(rows * length, -1)
    return F.cross_entropy(logits, ids.flatten(), reduction="none").view(rows, length) * mask


def next_tokens(m, ids, mask):
    return language_model_loss(m(ids, mask), ids.masked_fill(mask == 0, -100)).mean()


def gathered(m, ids, mask):
    return m(ids, mask).log_softmax(2).gather(2, ids[..., None])[..., 0] * mask


def labelled(m, ids, mask):
    return F.cross_entropy(m(ids, mask), ids.amax(1))


PADDED = {
    "own mean": ({}, padder(), lambda *b: (token_losses(*b).sum(1) / b[2].sum(1)).mean(), None),
    "next tokens": ({"positions": True}, padder(), next_tokens, None),
    "fixed width": ({"positions": True}, padder("left", 12), next_tokens, None),
    "masked pooling": ({"pooling": "masked"}, padder("left"), labelled, None),
    "pooling": ({"pooling": "all"}, padder(), labelled, "output depends"),
    "left": ({"positions": True}, padder("left"), next_tokens, "output depends"),
    "left, one by one": (
        {"positions": True},
        padder("left"),
        lambda *b: torch.stack([row.sum() for row in token_losses(*b)]).mean(),
        "output depends",
    ),
    "picked as Hugging Face does": (
        {"pooling": "all"},
        padder(),
        lambda m, ids, mask: labelled(m, ids, mask[steps.places(ids)[:, None]][:, 0]),
        "output depends",
    ),
    "shift on the left": ({}, padder("left"), next_tokens, "loss depends"),
    "over the width": ({}, padder(), lambda *b: token_losses(*b).mean(), "loss depends"),
    "gathered": ({}, padder(), lambda *b: (gathered(*b).sum(1) / b[2].sum(1)).mean(), None),
    "gathered over the width": ({}, padder(), lambda *b: gathered(*b).mean(), "loss depends"),
    "of the padding": (
        {},
        padder(),
        lambda m, ids, mask: (m(ids, mask).square().sum((1, 2)) / mask.sum(1)).mean(),
        "loss depends",
    ),
}


def padded_sum(name, bound=1.0, strategy="single"):
    options, collate, loss, _ = PADDED[name]
    run = Run(texts(), lambda: Tagger(**options), strategy, collate_fn=collate, max_grad_norm=bound)
    try:
        return run.train(loss, 3)
    except UnsupportedModelError as error:
        assert run.record["steps"] == 0
        return str(error)


def assert_exact_or_refused(name, run):
    options, collate, loss, message = PADDED[name]
    alone = steps.gradients_alone(loss, texts(), lambda: Tagger(**options), collate)
    bound = reference.median_norm(alone)
    for found in run(name, bound):
        if message:
            assert f"{message} on how far it is padded" in found
        else:
            reference.assert_matches(found, reference.clipped_sum(alone, bound), 1e-5)


@pytest.mark.parametrize("name", PADDED)
def test_padding_leaves_a_records_gradient_alone_or_is_refused(name):
    assert_exact_or_refused(name, lambda *args: [padded_sum(*args)])


@pytest.mark.parametrize("name", ["next tokens", "left", "over the width"])
def test_so_it_does_on_shards(pool, name):
    assert_exact_or_refused(name, lambda *args: pool.run(2, padded_sum, *args, "fsdp"))


def test_left_padding_is_found_where_few_labels_are_drawn():
    def collate(records):
        ids, mask = padder("left")(records)
        return ids, mask, ids.where(mask.bool() & (torch.rand(ids.shape) < 0.15), -100)

    run = Run(texts(), lambda: Tagger(positions=True), collate_fn=collate)
    with pytest.raises(UnsupportedModelError, match="output depends on how far it is padded"):
        run.train(lambda m, ids, k, labels: language_model_loss(m(ids, k), labels).mean())


def test_noise_in_the_model_may_not_be_scaled_by_the_width():
    def train(bound):
        def add_noise(layer, args, x):
            return x + torch.zeros_like(x).uniform_(-bound(x), bound(x))

        def noisy():
            model = Tagger()
            model.tokens.register_forward_hook(add_noise)
            return model

        Run(texts(), noisy, collate_fn=padder()).train(next_tokens)

    train(lambda x: 0.1)
    with pytest.raises(UnsupportedModelError, match="output depends on how far it is padded"):
        train(lambda x: 5 / x.shape[1:].numel() ** 0.5)  # as in NEFTune


def after_a_prompt(prompt, own_mean):
    """Return a loss on the tokens after the `prompt`, over their number or else over the width."""

    def loss(m, ids, mask):
        counted = mask * (mask.cumsum(1) > prompt)
        terms = token_losses(m, ids, mask) * counted
        return (terms.sum(1) / counted.sum(1).clamp(min=1)).mean() if own_mean else terms.mean()

    return loss


@pytest.mark.parametrize(("prompt", "most"), [(1, None), (3, 4)])
def test_a_shortest_record_with_no_label_hides_nothing(prompt, most):
    def run():
        data = [*texts(), torch.tensor([1])]
        options = {"lengths": list(map(len, data)), "max_physical_batch_size": most}
        return Run(data, Tagger, collate_fn=padder(), **options)

    with pytest.raises(UnsupportedModelError, match="loss depends on how far it is padded"):
        run().train(after_a_prompt(prompt, own_mean=False))
    (sound := run()).train(after_a_prompt(prompt, own_mean=True), 3)
    assert "epsilon_is_checked" not in sound.record


def test_padding_that_cannot_be_checked_shows_in_the_record():
    def one_by_one(m, ids, mask):
        return torch.stack([row.mean() for row in token_losses(m, ids, mask)]).mean()

    for loss, checked in (one_by_one, False), (next_tokens, True):
        run = Run(texts(), Tagger, collate_fn=padder())
        run.train(loss, 3)
        assert run.record.get("epsilon_is_checked", True) == checked


def test_a_width_that_python_divides_by_is_refused_once_it_changes():
    run = Run(texts() * 4, Tagger, batch_size=4, collate_fn=padder())
    with pytest.raises(UnsupportedModelError, match="loss depends on how far it is padded"):
        run.train(lambda m, ids, k: (token_losses(m, ids, k).sum(1) / ids.size(1)).mean(), 8)


def test_so_does_a_width_that_the_loop_picks():
    def trimmed(m, ids, mask):
        width = mask.sum(1).max()
        return labelled(m, ids[:, :width], mask[:, :width])

    data = TensorDataset(*padder()(texts() * 4))
    for loss, checked in (trimmed, False), (labelled, True):
        run = Run(data, lambda: Tagger(pooling="masked"), batch_size=4)
        run.train(loss, 8)
        assert run.record.get("epsilon_is_checked", True) == checked


def test_a_model_that_cannot_take_a_short_record_alone_trains_unchecked():
    class Fourth(Tagger):
        def forward(self, ids, mask):
            return super().forward(ids, mask)[:, 3]

    run = Run(texts(), Fourth, collate_fn=padder())
    run.train(labelled, 3)
    assert run.record["epsilon_is_checked"] is False


@pytest.mark.parametrize("records", range(16, 24))
def test_a_weight_that_is_warmed_up_is_not_taken_for_a_size(records):
    """It doubles from one check to the next, as small sizes often do."""
    run = Run((texts() * 3)[-records:], Tagger, batch_size=3, collate_fn=padder())
    for step in range(1, 9):
        run.train(lambda *batch, weight=step / 100: weight * next_tokens(*batch))
    assert run.record["steps"] == 8


def test_examples_that_are_packed_into_one_row_count_twice():
    def pack(records):
        ids = torch.cat(records)[None]
        return ids, torch.ones_like(ids)

    run = Run(texts(), Tagger, collate_fn=pack, noise_multiplier=1.0)
    next_tokens(run.model, *next(run.batches())).backward()
    with pytest.warns(UserWarning, match="no amplification"):
        run.optimizer.step()
    assert run.engine.accountant.history == ((1.0, 1.0, 4),)
