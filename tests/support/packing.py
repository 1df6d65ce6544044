"""Training on packed rows, and the sums that one document at a time gives."""

import copy

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening

from fsdp_dp import PrivacyEngine, language_model_loss
from fsdp_dp.optimizer import mechanism_behind
from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import privatise, whole, wrap


def llama(**options):
    return models.llama(**{"layers": 1} | options)[0]


def records(count=24, longest=12, shortest=1, seed=0):
    """Return documents of unequal lengths. Every third begins with a prompt that has no labels."""
    generator, found = torch.Generator().manual_seed(seed), []
    for number in range(count):
        length = int(torch.randint(shortest, longest + 1, (), generator=generator))
        ids = torch.randint(1, 41, (length,), generator=generator).tolist()
        prompt = length // 2 if number % 3 == 0 else 0
        found.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return found


def logits_of(model, batch, **options):
    return model(**{k: v for k, v in batch.items() if k != "labels"}, **options).logits


def own_loss(model, batch, criterion):
    return model(**batch).loss


def our_loss(model, batch, criterion):
    return language_model_loss(logits_of(model, batch), batch["labels"]).mean()


def criterions_loss(model, batch, criterion):
    return criterion(
        logits_of(model, batch)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    )


def gradients_alone(model, data):
    """Return each document's gradient in float64, with no position_ids and no other beside it."""

    def loss_of(model, ids, labels):
        logits, following = model(input_ids=ids).logits[0, :-1], labels[0, 1:]
        total = F.cross_entropy(logits, following, reduction="sum")
        return total / max(int((following != -100).sum()), 1)

    pairs = ([torch.tensor([record[key]]) for key in ("input_ids", "labels")] for record in data)
    return [reference.example_gradients(model, loss_of, *pair)[0] for pair in pairs]


class Run:
    """Steps that change no weight. `sums` and `draws` hold each one's clipped sum and records."""

    def __init__(self, model, data, strategy="single", collate=None, batch_size=6, **options):
        wrapping = {key: options.pop(key) for key in ("precision",) if key in options}
        model = wrap(copy.deepcopy(model).train(), strategy, **wrapping)
        loader = DataLoader(data, batch_size, collate_fn=collate or DataCollatorWithFlattening())
        self.engine, self._batch_size = PrivacyEngine(seed=0), batch_size
        self.model, self.optimizer, self.criterion, self.loader = privatise(
            model,
            loader,
            engine=self.engine,
            optimizer=torch.optim.SGD(model.parameters(), 0.0),
            **options,
        )
        self.mechanism = mechanism_behind(self.optimizer)
        self.sums, self.draws = [], []

    def train(self, loss=own_loss, steps=4):
        drawn, last = [], len(self.sums) + steps
        while len(self.sums) < last:
            for batch in self.loader:
                drawn += self.mechanism.ledger.matcher.latest.indices
                batch = {k: v.to(device()) if torch.is_tensor(v) else v for k, v in batch.items()}
                loss(self.model, batch, self.criterion).backward()
                self.optimizer.step()
                if not self.optimizer.accumulating:
                    self._note(drawn)
                    drawn = []
                    if len(self.sums) == last:
                        break
        return self

    def _note(self, drawn):
        named, divisor = self.model.named_parameters(), self.mechanism.plan.batch_size
        self.sums.append({n: whole(p.grad).double() * divisor for n, p in named if p.requires_grad})
        self.draws.append(drawn)


def run(build, data, strategy="single", loss=own_loss, steps=4, **options):
    done = Run(build(), data, strategy, **options).train(loss, steps)
    return done.sums, done.draws, done.engine.privacy_record(1e-5)


def assert_exact(build=llama, data=None, on=None, tolerance=1e-5, **options):
    """Require each step's sum to be that of the drawn documents alone, about half of them clipped.

    `on` runs a function on several ranks. Return the first rank's draws.
    """
    data = data or records()
    gradients, people = gradients_alone(build(), data), options.get("user_ids", range(len(data)))
    bound = reference.median_norm(gradients) * (0.7 if "user_ids" in options else 1)
    ranks = (on or (lambda f, *a, **k: [f(*a, **k)]))(
        run, build, data, max_grad_norm=bound, **options
    )
    sums, draws, record = ranks[0]
    for step, actual in enumerate(sums):
        groups = {}
        for index in (index for rank in ranks for index in rank[1][step]):
            groups.setdefault(people[index], []).append(gradients[index])
        means = [{n: sum(g[n] for g in own) / len(own) for n in own[0]} for own in groups.values()]
        if any(map(reference.norm, means)):
            reference.assert_matches(actual, reference.clipped_sum(means, bound), tolerance)
        else:
            assert not reference.norm(actual)
    assert record["sampler"] == "poisson"
    assert record.get("epsilon_is_checked", True) == options.get("check_loop", True)
    return draws
