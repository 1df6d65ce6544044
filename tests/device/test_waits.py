"""How often a planned micro-batch makes the host wait for the device."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.device.test_exact import LAYOUTS
from tests.support import models
from tests.support.pool import device
from tests.support.pretend import waits
from tests.support.training import classify, privatise, wrap

CASES = {
    "flat": {},
    "checkpointed": {"checkpointed": True, "clipping_memory": "20kB"},
    "per layer": {"clipping": "per_layer", "checkpointed": True},
    "adaptive": {"clipping": "adaptive"},
    "bf16": {"bf16": True},
    "a plain loss": {"plain": True},
    "its own loss": {"own": True},
}


def micro_batches(wrapping, checkpointed=False, bf16=False, plain=False, own=False, **options):
    """Return, for each micro-batch of the planned steps, the engine's waits by phase."""
    model, x, y = models.llama()
    y = y.clamp(min=0)
    if checkpointed:
        model.gradient_checkpointing_enable()
    model, optimizer, criterion, loader = privatise(
        wrap(model, bf16=bf16, **wrapping),
        TensorDataset(x.repeat(6, 1), y.repeat(6, 1)),
        batch_size=8,
        max_physical_batch_size=3,
        noise_multiplier=1.0,
        poisson_sampling=False,
        **options,
    )
    found, steps = [], 0
    for batch in loader:
        x, y = (tensor.to(device()) for tensor in batch)
        with waits.recorded() as seen:
            if own:
                model(x, labels=y).loss.backward()
            else:
                classify(model, x, y, nn.CrossEntropyLoss() if plain else criterion).backward()
            optimizer.step()
        if steps not in (0, 1, 3):
            found.append([wait for wait in seen if "transformers/" not in wait.through])
        steps += not optimizer.accumulating
    return [[(wait.kind, wait.in_backward) for wait in seen] for seen in found]


@pytest.mark.parametrize(
    ("layout", "case"),
    [("single", "a plain loss"), ("ddp", "flat"), ("fsdp", "checkpointed"), ("fsdp", "per layer")]
    + [("fsdp", "its own loss")]
    + [
        pytest.param(layout, case, marks=pytest.mark.slow)
        for layout, case in [("ddp", "adaptive"), ("fsdp", "bf16"), ("hsdp", "flat")]
    ],
)
def test_a_micro_batch_waits_once_and_not_in_its_backward(pretend, layout, case):
    world, wrapping = LAYOUTS[layout]
    for found in pretend.run(world, micro_batches, wrapping, **CASES[case]):
        assert len(found) >= 6
        assert all(own == [("event", False)] for own in found), found


def test_offloading_waits_once_more_for_the_gradients_to_arrive(pretend):
    world, wrapping = LAYOUTS["offload"]
    for found in pretend.run(world, micro_batches, wrapping):
        assert {tuple(own) for own in found} == {(("event", False),) * n for n in (1, 2)}


def order_of_two_models():
    """Return the events of one backward through two models, the older of which is called last."""
    events, made = [], []
    for name in "ab":
        model = wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "fsdp", blocks=nn.Linear)
        for layer in model:
            layer.register_forward_hook(
                lambda _, __, output, name=name: (
                    (
                        output.requires_grad
                        and output.register_hook(lambda _: events.append(name))
                        and None
                    )
                    or None
                )
            )
        made.append(privatise(model))
    for _ in range(4):
        events.clear()
        x = torch.randn(4, 4).to(device())
        first, second = (made[i][0](x).square().mean() for i in (1, 0))
        (first + second).backward()
        for _, optimizer, _, _ in made:
            optimizer.step()
    return "".join(events)


def test_two_models_in_one_loss_take_turns_in_the_order_of_make_private(pretend):
    assert pretend.run(2, order_of_two_models) == ["aabb", "aabb"]
