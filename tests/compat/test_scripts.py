"""What scripts that were written for Opacus do."""

import copy
import io

import opacus
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fsdp_dp
from fsdp_dp import BatchMemoryManager, ModuleValidator, PrivacyEngine, UnsupportedModelError
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact, private_sums, privatise, weights


def script(engine, wrapper=lambda model: model.to(device()), sigma=0.0, limit=None, **options):
    model, x, y = models.mlp()
    model, data = wrapper(model), TensorDataset(x, y)
    sampler = DistributedSampler(data, shuffle=False) if dist.is_initialized() else None
    model, optimizer, *criterion, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(data, 4 // (2 if sampler else 1), sampler=sampler),
        noise_multiplier=sigma,
        **{"max_grad_norm": 0.3, "poisson_sampling": False} | options,
    )
    loss = (
        criterion[0]
        if criterion
        else nn.CrossEntropyLoss(reduction=options.get("loss_reduction", "mean"))
    )

    def epoch(batches):
        for x, y in batches:
            optimizer.zero_grad()
            (0.5 * loss(model(x.to(device())), y.to(device()))).backward()
            optimizer.step()

    if limit:
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer
        ) as batches:
            assert max(len(x) for x, _ in batches) == limit
            epoch(batches)
    else:
        epoch(loader)
    epoch(loader)
    return list(weights(model).values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grad_sample_mode": "functorch", "loss_reduction": "sum"},
        {"grad_sample_mode": "ew"},
        {"clipping": "per_layer", "max_grad_norm": [0.1] * len(list(models.mlp()[0].parameters()))},
    ],
)
def test_without_noise_the_weights_are_opacus(options):
    expected = script(opacus.PrivacyEngine(), **options)
    torch.testing.assert_close(script(PrivacyEngine(), **options), expected, atol=1e-5, rtol=0)


def test_a_memory_manager_changes_no_weight():
    expected = script(PrivacyEngine(seed=1), sigma=1.0)
    torch.testing.assert_close(script(PrivacyEngine(seed=1), sigma=1.0, limit=2), expected)


def on_a_rank(way):
    from opacus.distributed import DifferentiallyPrivateDistributedDataParallel as Theirs

    wrapper = DistributedDataParallel if way == "stock DDP" else Theirs
    return script(PrivacyEngine(), lambda model: wrapper(model.to(device())), limit=1)


@pytest.mark.parametrize("way", ["stock DDP", "Opacus' DDP"])
def test_other_wrappers_give_the_weights_of_one_process(pool, way):
    for actual in pool.run(2, on_a_rank, way):
        torch.testing.assert_close(actual, script(PrivacyEngine()), atol=1e-5, rtol=0)


def reduces_only_while_plain():
    model = DistributedDataParallel(nn.Linear(2, 1).to(device()))
    privatise(model)
    assert not model.require_backward_grad_sync
    x = torch.full((1, 2), float(dist.get_rank()), device=device())
    model.to_standard_module()(x).backward()
    return model.module.weight.grad.tolist()


def test_stock_ddp_reduces_again_once_the_model_is_plain(pool):
    assert pool.run(2, reduces_only_while_plain) == [[[0.5, 0.5]]] * 2


@pytest.mark.parametrize("wrap_model", [True, False])
def test_the_model_can_be_made_plain_again(wrap_model):
    model, x, y = models.mlp()
    first = privatise(model, wrap_model=wrap_model)[0]
    assert first._module is model
    torch.save(model, io.BytesIO())
    twin = copy.deepcopy(model)
    assert not wrap_model or twin.to_standard_module() is twin
    F.cross_entropy(model(x), y).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    first.to_standard_module() if wrap_model else first.cleanup()
    F.cross_entropy(model(x), y).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not hasattr(model, "_module")


def test_the_account_can_be_read_and_taken_over_from_opacus():
    theirs, engine = opacus.accountants.PRVAccountant(), PrivacyEngine(seed=0)
    theirs.history = [(1.5, 0.5, 3)]
    engine.accountant.load_state_dict(theirs.state_dict())
    script(engine, sigma=1.5, poisson_sampling=True)
    assert engine.accountant.history == ((1.5, 0.5, 7),)
    theirs.history = [(1.5, 0.5, 7)]
    assert engine.accountant.get_epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5), abs=0.02)
    resumed = PrivacyEngine()
    resumed.accountant.load_state_dict(engine.accountant.state_dict())
    assert len(resumed.accountant) == resumed.privacy_record(1e-5)["steps"] == 7
    with pytest.raises(AttributeError):
        engine.accountant.history = []


def test_the_validator_mends_what_the_engine_refuses():
    layers = (
        nn.Conv1d(2, 12, 1),
        nn.BatchNorm1d(12),
        nn.InstanceNorm1d(12, track_running_stats=True),
    )
    model = nn.Sequential(nn.Sequential(*layers), nn.Flatten())
    assert len(ModuleValidator.validate(model)) == 2
    with pytest.raises(UnsupportedModelError, match=r"0\.1 \(BatchNorm1d\)"):
        ModuleValidator.validate(model, strict=True)
    fixed = ModuleValidator.fix_and_validate(model)
    assert not ModuleValidator.is_valid(model)
    assert repr(fixed[0][1]) == repr(opacus.validators.ModuleValidator.fix(model)[0][1])
    by_instance = (
        v.fix(model, replace_bn_with_in=True)
        for v in (ModuleValidator, opacus.validators.ModuleValidator)
    )
    assert len({repr(each[0][1]) for each in by_instance}) == 1
    assert_exact(fixed, torch.randn(4, 2, 5), torch.arange(4), tolerance=1e-4)


def test_what_is_missing_names_its_replacement():
    with pytest.raises(ImportError, match="make_private returns"):
        _ = fsdp_dp.DPOptimizer
    with pytest.raises(TypeError, match="no argument rand_on_empty; an empty batch"):
        privatise(nn.Linear(2, 2), rand_on_empty=True)
    with pytest.raises(TypeError, match="no argument torch_save_kwargs"):
        PrivacyEngine().save_checkpoint("x", module=nn.Linear(2, 2), torch_save_kwargs={})
    with pytest.raises(AttributeError, match="BatchMemoryManager"):
        privatise(nn.Linear(2, 2))[1].signal_skip_step()
    with pytest.raises(UnsupportedModelError, match="to_standard_module"):
        privatise(opacus.GradSampleModule(nn.Linear(2, 2)))


OUTPUTS = {
    "steps": lambda h: h,
    "last step": lambda h: h[-1],
    "flat": lambda h: h.flatten(0, 1),
}


@pytest.mark.parametrize("with_criterion", [False, True])
@pytest.mark.parametrize("output", OUTPUTS)
def test_time_major_models_are_exact_at_every_batch_size(output, with_criterion):
    def loss(model, x, y, criterion=F.cross_entropy):
        targets = y[:, -1] if output == "last step" else y.T.flatten()
        return criterion(model(x.T).flatten(0, -2), targets)

    torch.manual_seed(0)
    layers = {"table": nn.Embedding(9, 6), "rnn": nn.GRU(6, 6), "head": nn.Linear(6, 5)}
    model = Composed(lambda m, x: m.head(OUTPUTS[output](m.rnn(m.table(x))[0])), **layers)
    x, y = torch.randint(9, (6, 4)), torch.randint(5, (6, 4))
    gradients = reference.example_gradients(model, loss, x, y)
    bound, optimizer = reference.median_norm(gradients), torch.optim.SGD(model.parameters(), lr=0)
    model, optimizer, criterion, _ = privatise(
        model, optimizer=optimizer, batch_size=1, max_grad_norm=bound, batch_first=False
    )
    for size in (3, 6, 4, 5, 1, 0):  # as many examples as steps, and as classes
        loss(model, x[:size], y[:size], *[criterion] * with_criterion).backward()
        optimizer.step()
        actual = {name: parameter.grad for name, parameter in model.named_parameters()}
        if size:
            reference.assert_matches(actual, reference.clipped_sum(gradients[:size], bound), 1e-5)
        else:
            assert reference.norm(actual) == 0


LOGITS = Composed(lambda m, x: m.head(x), head=nn.Linear(3, 5))
PADDED = torch.tensor([[1, 2, 3, 4], [1, 2, -100, -100], [0, 1, 2, -100]])


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()), "labels that count"),
        (lambda z, y: F.cross_entropy(z.mT, y), "labels that count"),
        (lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]), "labels that count"),
        (lambda z, y: F.cross_entropy(z[:, 0], y[:, 0], z.new_ones(5).cumsum(0)), "class weights"),
    ],
)
def test_a_loss_whose_divisor_the_examples_share_is_refused(loss, reason):
    with pytest.raises(UnsupportedModelError, match=f"{reason}.*language_model_loss"):
        private_sums(
            LOGITS, torch.randn(3, 4, 3), PADDED, 1.0, loss=lambda m, x, y, _: loss(m(x), y)
        )


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: fsdp_dp.language_model_loss(z, y).mean(),
        lambda z, y: fsdp_dp.classification_loss(z, y, label_smoothing=0.1).mean(),
        lambda z, y: F.cross_entropy(z.max(1).values, y[:, 0]),
        lambda z, y: F.nll_loss(z.mT, y.clamp(min=0)),
        lambda z, y: F.cross_entropy(z[:, :2].flatten(0, 1), y[:, :2].flatten()),
    ],
)
def test_losses_of_one_example_each_are_exact(loss):
    assert_exact(LOGITS, torch.randn(3, 4, 3), PADDED, loss=lambda m, x, y, *_: loss(m(x), y))
