"""A training run with everything that a checkpoint has to carry."""

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fsdp_dp import GradScaler, PrivacyEngine
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, wrap

SEED = 918273645


class Run:
    """An epoch has 4 steps. `weights_seed` stands for what a new process does not know."""

    def __init__(
        self,
        strategy="single",
        *,
        weights_seed=0,
        dropout=0.0,
        engine=None,
        batches="",
        load_first=None,
        **options,
    ):
        torch.manual_seed(0)
        data = TensorDataset(torch.randint(7, (40,)), torch.randint(7, (40,)))
        torch.manual_seed(weights_seed)
        model = nn.Sequential(
            nn.Embedding(7, 5), nn.Linear(5, 5), nn.Dropout(dropout), nn.Linear(5, 7)
        )
        model[3].weight = model[0].weight
        model.register_buffer("mark", torch.randn(2))
        model = wrap(model, strategy)
        loader = DataLoader(data, 10, shuffle=batches == "shuffled")
        if batches == "distributed":
            loader = DataLoader(data, 5, sampler=DistributedSampler(data))
        self.engine = PrivacyEngine(**{"accountant": "rdp"} | (engine or {"seed": SEED}))
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 0.05)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.9**n)
        self.scaler = GradScaler(init_scale=4, growth_interval=2)
        self.step = self.epoch = 0
        if load_first:
            self.load(load_first)
        _, self.optimizer, self.criterion, self.loader = privatise(
            model,
            loader,
            engine=self.engine,
            optimizer=self.optimizer,
            **{"noise_multiplier": 1.0, "poisson_sampling": not batches} | options,
        )

    def train_to(self, last, after_each=lambda: None):
        while self.step < last:
            if isinstance(self.loader.sampler, DistributedSampler):
                self.loader.sampler.set_epoch(self.epoch)
            for x, y in self.loader:
                loss = classify(self.model, x.to(device()), y.to(device()), self.criterion)
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                if not self.optimizer.accumulating:
                    self.step += 1
                    self.schedule.step()
                    self.optimizer.noise_multiplier *= 0.99
                    after_each()
                    if self.step == last:
                        break
            self.epoch = self.step // 4
        return self

    def parts(self):
        return {
            "module": self.model,
            "optimizer": self.optimizer,
            "schedulers": [self.schedule],
            "scaler": self.scaler,
        }

    def save(self, path):
        self.engine.save_checkpoint(path, **self.parts())
        return self

    def load(self, path):
        found = self.engine.load_checkpoint(path, **self.parts())
        self.step, self.epoch = found["step"], found["epoch"]
        return self

    def outcome(self):
        return {
            "weights": weights(self.model),
            "epsilon": self.engine.get_epsilon(1e-5),
            "scale": self.scaler.get_scale(),
            "bound": self.optimizer.max_grad_norm,
            "rate": self.schedule.get_last_lr(),
        }


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    assert actual["epsilon"] == expected["epsilon"]
