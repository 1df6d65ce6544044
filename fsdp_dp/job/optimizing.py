"""A job's optimizer, and the schedule of its learning rate."""

import math

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fsdp_dp.job.schema import TrainConfig


def build_optimizer(module: nn.Module, train: TrainConfig) -> Optimizer:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    rate, decay = train.learning_rate, train.weight_decay
    if train.optimizer == "sgd":
        return torch.optim.SGD(trained, rate, train.momentum, weight_decay=decay)
    return torch.optim.AdamW(trained, rate, weight_decay=decay)


def build_schedule(optimizer: Optimizer, train: TrainConfig, steps: int) -> LambdaLR:
    """The rate rises linearly over the warm-up, and then follows `train.schedule`."""

    def factor(done: int) -> float:
        if done < train.warmup_steps:
            return (done + 1) / train.warmup_steps
        left = (steps - done) / max(1, steps - train.warmup_steps)
        factors = {"linear": left, "cosine": math.sin(left * math.pi / 2) ** 2, "constant": 1.0}
        return factors[train.schedule]

    return LambdaLR(optimizer, factor)
