"""The life cycle of what is attached to a model."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_dp import PrivacyEngine
from tests.support import models, reference, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact, classify, private_sums, privatise, wrap


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_in_a_forward_leaves_nothing_switched_on():
    plain, x, y = models.mlp()

    def loss(model, x, y, criterion=None):
        if criterion is not None:
            with model[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
                model(x)
            nn.BatchNorm1d(8)(torch.randn(4, 8))  # which the interceptor would refuse
            assert torch.is_grad_enabled()
        return classify(model, x, y, criterion)

    assert_exact(plain, x, y, loss=loss)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_criterion_on_two_models_gives_each_its_gradient(precision):
    torch.manual_seed(0)
    pair, x, y = [nn.Linear(6, 6) for _ in "ab"], torch.randn(5, 6), torch.randint(6, (5,))
    expected = reference.example_gradients(
        Composed(lambda m, x: m.a(x) + m.b(x), a=pair[0], b=pair[1]), classify, x, y
    )
    options = {"batch_size": 8, "max_grad_norm": 99.0}
    a, first, criterion, _ = privatise(wrap(pair[0], "single"), precision=precision, **options)
    b, second, _, _ = privatise(wrap(pair[1], "single"), **options)
    x, y = x.to(device()), y.to(device())
    criterion(b(x) + a(x), y).backward()
    first.step(), second.step()
    found = {
        f"{n}.{k}": 8 * p.grad.cpu()
        for n, m in (("a", a), ("b", b))
        for k, p in m.named_parameters()
    }
    reference.assert_matches(
        found, reference.clipped_sum(expected, 99.0), 2e-2 if precision else 1e-5
    )


def chain(m, x):
    for block in m.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def gathers_and_recomputations():
    """Return a planned backward's gathers (g) and the blocks' recomputations (r), in order."""
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
    model = wrap(Composed(chain, blocks=blocks), "fsdp")
    model, optimizer, criterion, _ = privatise(model, clipping_memory=0)
    events = []
    for block in blocks:
        block[0].register_forward_pre_hook(lambda *_: events.append("r"))
    x, y = torch.randn(4, 8, device=device()), torch.arange(4, device=device())
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_gather_into_tensor", "all_gather_single"):
            if gather := getattr(dist, name, None):
                patch.setattr(
                    dist, name, lambda *a, f=gather, **k: events.append("g") or f(*a, **k)
                )
        for _ in range(3):
            loss = classify(model, x, y, criterion)
            events.clear()
            loss.backward()
            optimizer.step()
    return "".join(events)


def test_both_passes_gather_a_block_ahead(pool):
    assert pool.run(2, gathers_and_recomputations) == ["ggrgrr" * 2] * 2


@pytest.mark.parametrize(
    ("case", "reason"), [("packed_lstm", "moves rows"), ("dead", "gradient of exactly zero")]
)
def test_a_model_that_is_probed_in_every_step_says_so(case, reason, capsys):
    dead = Composed(lambda m, x: m.a(x) + 0 * m.b(x), a=zoo.mlp(), b=nn.Linear(zoo.N, zoo.N))
    engine = PrivacyEngine(seed=0)
    model = wrap(dead if case == "dead" else zoo.build(case), "single")
    model, optimizer, criterion, _ = privatise(model, engine=engine)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(7):
            x, y = torch.randn(zoo.N, zoo.N, zoo.N), torch.randint(zoo.N, (zoo.N, zoo.N))
            classify(model, x.to(device()), y.to(device()), criterion).backward()
            optimizer.step()
    [message] = [str(w.message) for w in caught if "probed in every step" in str(w.message)]
    assert reason in message
    engine.explain()
    assert "probed in every step" in capsys.readouterr().out.splitlines()[0]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_backward_that_creates_a_graph_is_exact(monkeypatch):
    backward = torch.Tensor.backward
    model, x, y = models.llama()
    expected = private_sums(model, x, y, 0.5)
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: backward(loss, create_graph=True))
    torch.testing.assert_close(private_sums(model, x, y, 0.5), expected)
