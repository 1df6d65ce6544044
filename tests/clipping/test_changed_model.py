"""A model that is changed, copied, or called in other ways after `make_private`."""

import copy
import inspect
import io
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine, UnsupportedModelError
from tests.support import models
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact, classify, on_ranks, privatise, weights, wrap

pytestmark = pytest.mark.filterwarnings("ignore:This step is charged")


def started(build=models.mlp, strategy="single", steps=3):
    """Return a private model whose next step is a planned one."""
    model, x, y = build()
    engine, x, y = PrivacyEngine(seed=0), x.to(device()), y.to(device())
    model, optimizer, criterion, _ = privatise(wrap(model, strategy), engine=engine)
    for _ in range(steps):
        classify(model, x, y, criterion).backward()
        optimizer.step()
    return engine, model, optimizer, lambda m=model, c=criterion: classify(m, x, y, c)


def new_head(model):
    model[3] = nn.Linear(8, 5, device=device())


def layer_after_a_deletion(model):
    del model[1]
    model.extend([nn.Tanh(), nn.Linear(5, 5, device=device())])


def assigned(model):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)


def adapter(model):
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), model)


CHANGES = {
    new_head: r"3\.weight was replaced",
    layer_after_a_deletion: r"4\.weight was added",
    assigned: r"0\.weight was replaced.*drop assign=True",
    adapter: r"0\.lora_A\.default\.weight was added",
}


def refuse_change(change, strategy="single", steps=3):
    _, model, optimizer, loss = started(strategy=strategy, steps=steps)
    change(model)
    optimizer.zero_grad()
    value = loss()  # an evaluation works
    with pytest.raises(UnsupportedModelError, match=CHANGES[change]):
        value.backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_new_parameters_are_refused(change, steps):
    refuse_change(change, steps=steps)


@pytest.mark.parametrize("change", [new_head, assigned])
def test_new_parameters_of_a_sharded_model_are_refused(pool, change):
    pool.run(2, refuse_change, change, "fsdp")


@pytest.mark.parametrize("change", CHANGES)
def test_the_inputs_of_a_changed_model_get_their_gradients(change):
    _, model, _, _ = started()
    change(model)
    x = torch.randn(3, 8, device=device(), requires_grad=True)
    found, expected = (torch.autograd.grad(m(x).sum(), x) for m in (model, copy.deepcopy(model)))
    torch.testing.assert_close(found, expected)


def test_a_resized_embedding_is_refused():
    _, model, _, loss = started(models.gpt2)
    model.resize_token_embeddings(50, mean_resizing=False)
    with pytest.raises(UnsupportedModelError, match=r"wte\.weight was resized"):
        loss().backward()


def test_a_new_layer_is_refused_only_when_a_gradient_reaches_it():
    _, model, optimizer, loss = started()
    model[1].spare = nn.Linear(5, 5, device=device())
    model.append(nn.Linear(5, 5, device=device()).requires_grad_(False))
    loss().backward()
    optimizer.step()
    with pytest.raises(UnsupportedModelError, match=r"1\.spare\.\w+ was added"):
        loss(lambda x: model[1].spare(model(x)), None).backward()
    model[4].requires_grad_()
    with pytest.raises(UnsupportedModelError, match=r"4\.weight was added"):
        loss().backward()


def test_a_new_layer_inside_a_reentrant_checkpoint_gets_no_raw_gradient():
    def build():
        def forward(m, x):
            return checkpoint(m.rest, m.first(x), use_reentrant=True)

        parts = {"first": nn.Linear(8, 5), "rest": nn.Sequential(nn.Linear(5, 5))}
        return Composed(forward, **parts), *models.mlp()[1:]

    _, model, _, loss = started(build)
    model.rest.append(nn.Linear(5, 5, device=device()))
    with pytest.raises(UnsupportedModelError, match=r"rest\.1\.\w+ was added"):
        loss().backward()
    assert all(parameter.grad is None for parameter in model.rest[1].parameters())


def test_the_buffers_of_a_new_layer_are_guarded():
    _, model, _, loss = started()
    model.append(Composed(lambda m, x: x + 0 * m.seen.copy_(x.detach().max())))
    model[4].register_buffer("seen", torch.zeros((), device=device()))
    with pytest.raises(UnsupportedModelError, match=r"writes to 4\.seen"):
        loss()


def train_a_new_head(strategy):
    engine, model, _, loss = started(strategy=strategy)
    torch.manual_seed(dist.get_rank())
    new_head(model)
    model, optimizer, criterion, _ = privatise(model, engine=engine)
    before = weights(model)
    loss(c=criterion).backward()
    optimizer.step()
    assert not torch.equal(before["3.weight"], weights(model)["3.weight"])
    return weights(model)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_make_private_again_trains_them_alike_on_all_ranks(pool, strategy):
    torch.testing.assert_close(*pool.run(2, train_a_new_head, strategy), rtol=0, atol=0)


def through_forward(model, x, y, criterion=None):
    return classify(model.forward, x, y, criterion)


def test_forward_trains(pool):
    assert_exact(*models.mlp(), loss=through_forward)
    assert_exact(*models.mlp(), loss=through_forward, run=on_ranks(pool, 2), strategy="fsdp")


def evaluate_through_forward():
    _, model, _, _ = started(strategy="fsdp")
    x = torch.randn(2, 8, device=device())
    with torch.no_grad():
        torch.testing.assert_close(model.eval().forward(x), model(x))


def test_forward_evaluates_a_sharded_model(pool):
    pool.run(2, evaluate_through_forward)


def test_forward_is_the_plain_method_to_copies_and_to_inspect():
    _, model, _, _ = started(lambda: (nn.Linear(8, 5), *models.mlp()[1:]))
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    file, x = io.BytesIO(), torch.randn(2, 8, device=device())
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        nn.init.zeros_(other.weight)
        torch.testing.assert_close(other.forward(x), other.bias.expand(2, 5))
        assert "forward" not in vars(other)  # which DataParallel's replicas would share
    assert vars(model.to_standard_module()).keys().isdisjoint({"forward", "__getstate__"})


def test_a_model_with_its_own_deepcopy_is_copied_apart():
    _, model, _, _ = started(lambda: (weight_norm(nn.Linear(8, 5)), *models.mlp()[1:]), steps=0)
    other, x = copy.deepcopy(copy.deepcopy(model)), torch.randn(2, 8, device=device())
    nn.init.zeros_(other.parametrizations.weight.original0)
    torch.testing.assert_close(other.forward(x), other.bias.expand(2, 5))


def test_a_shallow_copy_runs_on_its_own_attributes():
    model = privatise(wrap(Composed(lambda m, x: m.a(x), a=nn.Linear(2, 2)), "single"))[0]
    other, x = copy.copy(model), torch.randn(3, 2, device=device())
    other.function = lambda m, x: -m.a(x)
    with torch.no_grad():
        torch.testing.assert_close(other(x), -model.forward(x))


def test_a_forward_that_the_user_wraps_runs_once():
    _, model, _, _ = started()
    inner, x = model.forward, torch.randn(2, 8, device=device())
    expected = model(2 * x)
    model.forward = lambda x: inner(2 * x)
    torch.testing.assert_close(model.forward(x), expected)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 3), nn.Linear(3, 5)

    def encode(self, x):
        return self.encoder(x).tanh()

    def decode(self, z):
        return self.decoder(z)


def wrapper_in_the_error(strategy):
    model, (_, x, y) = privatise(wrap(Autoencoder(), strategy))[0], models.mlp()
    with pytest.raises(UnsupportedModelError) as error:
        classify(lambda x: model.decode(model.encode(x)), x.to(device()), y.to(device())).backward()
    return "\n".join(line[4:] for line in str(error.value).splitlines() if line[:4] == "    ")


def test_calls_of_parts_show_a_wrapper_that_trains(pool):
    source, scope = wrapper_in_the_error("single"), {"torch": torch}
    assert pool.run(2, wrapper_in_the_error, "fsdp") == [source] * 2
    exec(source, scope)
    assert_exact(
        scope["Step"](Autoencoder()),
        *models.mlp()[1:],
        loss=lambda model, x, y, criterion=None: classify(lambda x: model(x)[0], x, y, criterion),
    )


@pytest.mark.parametrize("size", [None, 3])
def test_update_bn_on_a_copy_is_reported_unless_the_data_is_public(size):
    model = wrap(nn.Sequential(nn.BatchNorm1d(8).eval(), nn.Linear(8, 1)), "single")
    data = TensorDataset(torch.randn(6, 8) + 3)
    model, _, _, loader = privatise(model, data, batch_size=6, max_physical_batch_size=size)
    average = AveragedModel(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        update_bn(DataLoader(torch.randn(6, 8), 6), average, device())
    with pytest.warns(UserWarning, match="writes the private data's mean(?s:.*)update_bn"):
        update_bn(loader, average, device())
