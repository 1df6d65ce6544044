"""Whatever a compiled block holds, it is exact: compiled, or else eager and with one warning."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_dp import UnsupportedModelError, torch_compat
from tests.support import compiling, reference
from tests.support.compiling import BACKEND, assert_exact
from tests.support.models import Composed, shaken
from tests.support.training import classify

WIDTH = 8


def through_blocks(m, x):
    x = m.stem(x)
    for block in m.blocks:
        x = block(x)
        x = x[0] if isinstance(x, tuple) else x
    return m.head(x)


def stack(function, **parts):
    """Return a model of two blocks with this `function`, and examples of three tokens."""
    torch.manual_seed(0)

    def block():
        own = {"a": nn.Linear(WIDTH, WIDTH), "b": nn.Linear(WIDTH, WIDTH), "w": torch.randn(WIDTH)}
        return Composed(function, **own, **{name: make() for name, make in parts.items()})

    ends = {"stem": nn.Linear(4, WIDTH), "head": nn.Linear(WIDTH, 5)}
    model = Composed(through_blocks, blocks=nn.ModuleList([block(), block()]), **ends)
    return shaken(model), torch.randn(6, 3, 4), torch.randint(5, (6, 3))


def plain(m, x):
    return m.b(m.a(x).tanh()) * m.w


def broken_in_two(m, x):
    x = m.a(x).tanh()
    torch._dynamo.graph_break()
    return m.b(x) * m.w


def in_place(m, x):
    y = m.a(x)
    y += m.w
    return m.b(y.relu_()).mul_(0.5)


def inner_checkpoint(m, x):
    return checkpoint(plain, m, x, use_reentrant=False) + x


SAVING_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def selective_checkpoint(m, x):
    return checkpoint(plain, m, x, use_reentrant=False, context_fn=SAVING_PRODUCTS) + x


def in_python(m, x):
    a, b = x.unflatten(2, (2, -1)).split(1, 2)
    x = torch.cat([1 - a, 2 / (b**2 + 1)], 2).flatten(2)
    return plain(m, x / x.norm(dim=2, keepdim=True))


def convolved(m, x):
    return plain(m, m.groups(m.convolution(x.mT)).mT)


COMPILED = {
    "plain": (plain, {}),
    "a prepared weight": (lambda m, x: m.b(m.a(x)) * (1 + m.w.to(x.dtype)), {}),
    "a slice of a weight": (
        lambda m, x: F.linear(x[..., :4], m.a.weight[:, 2:6]) + plain(m, x),
        {},
    ),
    "a layer used twice": (lambda m, x: plain(m, plain(m, x)), {}),
    "an output that is not used": (lambda m, x: (m.a(x) * m.w, m.b(x)), {}),
    "a frozen weight": (lambda m, x: F.linear(m.b(x), m.a.weight.detach(), m.a.bias) * m.w, {}),
    "methods in Python": (in_python, {}),
    "a graph break": (broken_in_two, {}),
    "writes in place": (in_place, {}),
    "a checkpoint": (inner_checkpoint, {}),
    "a selective checkpoint": (selective_checkpoint, {}),
    "torch's attention": (
        lambda m, x: plain(m, m.layer(x)),
        {"layer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)},
    ),
    "a convolution": (
        convolved,
        {
            "convolution": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "groups": lambda: nn.GroupNorm(2, WIDTH),
        },
    ),
}


@pytest.mark.parametrize("name", COMPILED)
def test_it_runs_compiled(name):
    function, parts = COMPILED[name]
    calls, said = assert_exact(*stack(function, **parts), clipping_memory=0)
    assert not said
    assert calls == (4 if function is broken_in_two else 2)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def sorted_rows(m, x):
    rows = x.flatten(0, 1)
    order = rows[:, 0].argsort()
    return plain(m, rows[order])[order.argsort()].view_as(x)


EAGER = {
    "to einsum": lambda m, x: torch.einsum("btd,ed->bte", plain(m, x), m.a.weight),
    "autograd.Function": lambda m, x: Doubled.apply(plain(m, x)),
    "picks rows": sorted_rows,
    "no graph": torch.compiler.disable(plain),
    "same for all examples": lambda m, x: plain(m, x) + m.b(torch.ones_like(m.w).expand(3, -1)),
}


@pytest.mark.parametrize("reason", EAGER)
def test_it_runs_eagerly_with_one_warning(reason):
    calls, (said,) = assert_exact(*stack(EAGER[reason]))
    assert calls == 0
    assert reason in said
    assert "blocks.0, blocks.1" in said


def test_a_compiler_that_fails_leaves_the_block_eager():
    def failing(graph, inputs):
        raise OSError("no C++ compiler")

    before = functools.partial(compiling.compile_blocks, backend=failing)
    calls, (said,) = assert_exact(*stack(plain), before=before)
    assert calls == 0
    assert "no C++ compiler" in said


def test_a_compiled_function_runs_compiled():
    gate = torch.compile(lambda x, w: x * x.sigmoid() * w, backend=BACKEND)
    with torch.compiler.set_stance("force_eager"):
        model, x, y = stack(lambda m, x: gate(m.b(m.a(x)), m.w))
        gradients = reference.example_gradients(model, classify, x, y)
    steps, said = compiling.train(model, x, y, 0.1, before=None)
    reference.assert_matches(steps[-1].sums, reference.clipped_sum(gradients, 0.1), 1e-5)
    assert (steps[-1].compiled_calls, said) == (2, [])


def test_sizes_that_change_cause_few_compilations():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def cut(model, x, y, criterion):
        length = next(lengths)
        return classify(model, x.repeat(1, 4, 1)[:, :length], y.repeat(1, 4)[:, :length], criterion)

    sizes, lengths = [6, 5, 4, 3, 2] * 4, iter([*range(2, 12)] * 2)
    before = functools.partial(compiling.compile_blocks, backend=counting)
    steps, _ = compiling.train(*stack(plain), 1.0, before=before, sizes=sizes, loss=cut)
    assert len(graphs) == 2
    assert [step.compiled_calls for step in steps[-10:]] == [2] * 10


def test_an_example_that_is_not_finite_adds_nothing():
    model, x, y = stack(plain)
    gradients = reference.example_gradients(model, classify, x[:5], y[:5])
    x[5] = torch.nan
    steps, _ = compiling.train(model, x, y, 0.1, sizes=[5, 4, 5, 4, 5, 6])
    assert steps[-1].compiled_calls == 4  # the micro-batch is run again
    reference.assert_matches(steps[-1].sums, reference.clipped_sum(gradients, 0.1), 1e-5)


@pytest.mark.parametrize("backend", [BACKEND, pytest.param("inductor", marks=pytest.mark.slow)])
def test_dropout_keeps_the_bound_in_two_passes(backend):
    def dropping(m, x):
        return checkpoint(lambda x: plain(m, F.dropout(x, 0.5)), x, use_reentrant=False)

    model, x, y = stack(dropping)
    x[1:] = torch.nan
    before = functools.partial(compiling.compile_blocks, backend=backend)
    options = {"before": before, "sizes": [1] * 5 + [3] * 3, "clipping_memory": 0}
    steps, said = compiling.train(model, x, y, 1e-3, **options)
    assert steps[-1].compiled_calls
    assert not said
    for step in steps:
        assert reference.norm(step.sums) == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("backend", [BACKEND, pytest.param("inductor", marks=pytest.mark.slow)])
def test_mixing_that_sets_in_later_is_refused(backend):
    def mixing(m, x):
        return plain(m, F.dropout(x, 0.1) + m.share * x.roll(1, 0))

    def loss(model, x, y, criterion):
        for block in model.blocks:
            block.share = torch.tensor(float(len(done) >= 7), device=x.device)
        done.append(None)
        return classify(model, x, y, criterion)

    done, before = [], functools.partial(compiling.compile_blocks, backend=backend)
    with pytest.raises(UnsupportedModelError, match="mixes"):
        compiling.train(*stack(mixing), 1.0, before=before, sizes=[6] * 8, loss=loss)
    assert len(done) == 8


@pytest.mark.parametrize("kind", ["forward", pytest.param("backward", marks=pytest.mark.slow)])
def test_blocks_that_share_a_graph_keep_their_own_hooks(kind):
    model, x, y = stack(plain)
    if kind == "forward":
        model.blocks[1].a.register_forward_hook(lambda layer, args, output: 3 * output)
    else:
        model.blocks[1].a.register_full_backward_hook(lambda layer, found, _: (2 * found[0],))
    calls, _ = assert_exact(model, x, y)
    assert calls


def test_a_lone_example_does_not_hide_that_a_weight_was_scaled():
    model, x, y = stack(lambda m, x: plain(m, x + m.positions * m.scale))
    for block in model.blocks:
        block.positions = nn.Parameter(torch.randn(1, 3, WIDTH))
        block.register_buffer("scale", 3 * torch.rand(WIDTH))
    assert_exact(model, x, y, sizes=[1] * 4)


def through_checkpoints(m, x):
    x = m.stem(x)
    for block in m.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return m.head(x)


def checkpointed(function):
    model, x, y = stack(function)
    model.function = through_checkpoints
    return model, x, y


def test_a_recomputation_takes_the_graph_that_its_forward_took():
    def two_calls(model, x, y, criterion=None):
        n = next(lengths, 2)
        return classify(model, x, y, criterion) + classify(model, x[:, :n], y[:, :n], criterion)

    (model, x, y), lengths = checkpointed(plain), iter([3] * 3)
    steps, _ = compiling.train(model, x, y, 0.1, loss=two_calls)
    expected = reference.clipped_sum(reference.example_gradients(model, two_calls, x, y), 0.1)
    for step in steps[3:]:
        assert step.compiled_calls
        reference.assert_matches(step.sums, expected, 1e-5)


def test_a_compiled_models_second_run_is_compiled_too():
    model, x, y = checkpointed(plain)
    gradients = reference.example_gradients(model, classify, x[:5], y[:5])
    x[5] = torch.nan
    whole = functools.partial(torch.compile, backend=BACKEND, dynamic=True)
    steps, _ = compiling.train(model, x, y, 0.1, before=None, after=whole, sizes=[5] * 4 + [6])
    assert steps[-1].compiled_calls
    reference.assert_matches(steps[-1].sums, reference.clipped_sum(gradients, 0.1), 1e-5)


def test_a_recomputation_that_stops_early_leaves_no_autocast_open():
    def ending_in_fp32(m, x):
        x = m.a(x).tanh() * m.w
        with torch.autocast(x.device.type, enabled=False):
            return m.b(x.to(m.w.dtype))

    calls, _ = assert_exact(*checkpointed(ending_in_fp32), bf16=True, tolerance=0.1)
    assert calls
    # While one is open, autocast keeps its casts of the weights, however those change.
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    for value in (1.0, 2.0):
        nn.init.constant_(layer.weight, value)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x) == value


@pytest.mark.slow
def test_a_recomputation_whose_input_is_no_view_follows_changing_sizes():
    def viewed(block, args):  # as FSDP2 does
        return args if torch_compat.in_a_backward() else args[0].view_as(args[0])

    def before(model):
        for block in model.blocks:
            block.register_forward_pre_hook(viewed)
            block.forward = torch.compile(block.forward, backend=BACKEND, dynamic=True)
        return model

    calls, said = assert_exact(*checkpointed(plain), before=before)
    assert (calls, said) == (2, [])


@pytest.mark.slow
def test_a_hook_may_be_there_for_the_forward_alone():
    def logging(model, x, y, criterion=None):
        with contextlib.ExitStack() as hooks:
            if criterion and next(logs):
                hooks.enter_context(model.blocks[1].a.register_forward_hook(note))
            return classify(model, x, y, criterion)

    def note(layer, args, output):
        seen["output"] = output.detach()

    seen, logs = {}, iter([False] * 3 + [True, True, False])
    assert assert_exact(*checkpointed(plain), loss=logging, sizes=[6] * 6) == (2, [])
    assert seen


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_runs_compiled(monkeypatch):
    def biased(score, example, head, query, key):
        return score + 0.1 * (key - query)

    def attending(m, x):
        heads = m.a(x).unflatten(2, (2, -1)).transpose(1, 2)
        return m.b(attend(heads, heads, heads, biased).transpose(1, 2).flatten(2)) * m.w

    def plainly(query, key, value, _):
        places = torch.arange(3, dtype=query.dtype, device=query.device)
        return F.scaled_dot_product_attention(query, key, value, 0.1 * (places - places[:, None]))

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # only its kernels need a GPU
    (model, x, y), attend = stack(attending), plainly
    expected = reference.clipped_sum(reference.example_gradients(model, classify, x, y), 0.1)
    for before in (None, compiling.compile_blocks):
        attend = torch.compile(flex.flex_attention, backend=BACKEND)
        steps, said = compiling.train(model, x, y, 0.1, before=before)
        assert (steps[-1].compiled_calls, said) == (2, [])
        for step in steps:
            reference.assert_matches(step.sums, expected, 1e-5)
