import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_dp import UnsupportedModelError, register_rule, verify
from tests.support import models, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap


def placed(model, *batch):
    return wrap(model, "single"), [tensor.to(device()) for tensor in batch]


def each_examples_loss(model, batch):
    losses = F.cross_entropy(model(batch[0]).logits.mT, batch[1], reduction="none")
    return losses.sum(1) / (batch[1] >= 0).sum(1)


def test_a_private_model_with_dropout_passes_and_is_left_alone():
    model, batch = placed(*models.mlp())
    privatise(model.insert(1, nn.Dropout()))
    before, state = weights(model), torch.get_rng_state()
    errors = verify(model, batch, nn.CrossEntropyLoss())
    assert errors.keys() == before.keys()
    assert 0 < max(errors.values()) < 1e-5
    torch.testing.assert_close((weights(model), torch.get_rng_state()), (before, state))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("build", [models.gpt2, models.mixtral])
def test_language_models_with_dropout_in_checkpoints(build):
    model, batch = placed(*build())
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert max(verify(model, batch, each_examples_loss).values()) < 1e-5


def test_a_mean_over_the_tokens_of_the_whole_batch_fails():
    def stock(model, batch):
        return F.cross_entropy(model(batch[0]).logits.mT, batch[1])

    with pytest.raises(UnsupportedModelError, match="a mean over all its tokens"):
        verify(*placed(*models.gpt2()), stock)


def test_a_wrong_rule_fails_by_name():
    class Scale(zoo.Opaque):
        pass

    register_rule(Scale)(lambda gradient, x, weight: (None, gradient.flatten(1, -2).sum(1)))
    model = Composed(lambda m, x: Scale.apply(m.a(x), m.v), a=zoo.linear(), v=zoo.vector())
    model, batch = placed(model, *torch.randn(2, 4, 3, zoo.N))
    with pytest.raises(UnsupportedModelError, match=r"by [\d.]+ in v,"):
        verify(model, batch, nn.MSELoss())


def test_a_model_that_mixes_is_refused():
    model = Composed(lambda m, x: m.a(x - x.mean(0) / 2), a=zoo.linear())
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        verify(*placed(model, *torch.randn(2, 4, zoo.N)), nn.MSELoss())


def sharded():
    model, x, y = models.mlp()
    with pytest.raises(ValueError, match="before FSDP2Wrapper"):
        verify(wrap(model, "fsdp"), (x, y), nn.CrossEntropyLoss())


def test_bad_input(pool):
    model, x, y = models.mlp()
    with pytest.raises(ValueError, match="at least 2 examples"):
        verify(model, (x[:1], y[:1]), nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match=r"must be \(inputs, targets\)"):
        verify(model, {"x": x, "y": y}, nn.CrossEntropyLoss())
    pool.run(2, sharded)
