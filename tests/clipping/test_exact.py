"""Every rule against the one-example loop, on one process."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from tests.support import models
from tests.support.models import Composed, shaken
from tests.support.training import assert_exact, classify

N = 6  # examples, tokens and width alike, so that a wrong axis raises nothing


def positions(x):
    return torch.arange(x.shape[1], device=x.device)


def add_in_place(m, x):
    h = m.table(x)
    h += m.places(positions(x))
    return h


def time_major(m, x):
    return m.b(m.norm(m.a(x.transpose(0, 1)).cumsum(0) + m.places[:, None])).transpose(0, 1)


ON_FEATURES = {
    "linear": lambda: nn.Linear(N, N),
    "ghost linear": lambda: nn.Sequential(nn.Linear(N, 40), nn.Linear(40, 40), nn.Linear(40, N)),
    "in-place activation": lambda: nn.Sequential(nn.Linear(N, N), nn.ReLU(True), nn.Linear(N, N)),
    "Conv1D": lambda: nn.Sequential(Conv1D(40, N), nn.Tanh(), Conv1D(30, 40), Conv1D(N, 30)),
    "layer norm": lambda: nn.LayerNorm(N),
    "layer norm over two axes": lambda: nn.LayerNorm((N, N), bias=False),
    "RMS norm": lambda: nn.RMSNorm(N),
    "Llama's RMS norm": lambda: LlamaRMSNorm(N),
    "Gemma's RMS norm": lambda: GemmaRMSNorm(N),
    "group norm": lambda: nn.GroupNorm(2, N),
    "instance norm": lambda: nn.InstanceNorm1d(N, affine=True),
    "layer called twice": lambda: Composed(
        lambda m, x: m.c(m.b(m.b(m.a(x)).tanh())),
        a=nn.Linear(N, 40),
        b=nn.Linear(40, 40),
        c=nn.Linear(40, N),
    ),
    "formed and ghost uses of one layer": lambda: Composed(
        lambda m, x: m.a(x) + m.a(x[:, 0])[:, None], a=nn.Linear(N, N)
    ),
    "sliced position table": lambda: Composed(
        lambda m, x: x + m.places[:, : x.shape[1]], places=torch.randn(1, 9, N)
    ),
    "bare position table": lambda: Composed(lambda m, x: m.places + x, places=torch.randn(N, N)),
    "class token": lambda: Composed(
        lambda m, x: torch.cat([m.a.expand(len(x), -1, -1), m.b.repeat(len(x), 1, 1), x[:, 2:]], 1),
        a=torch.randn(1, 1, N),
        b=torch.randn(1, 1, N),
    ),
    "a parameter by keyword": lambda: Composed(
        lambda m, x: torch.addcmul(x, x, tensor2=m.a), a=torch.randn(N)
    ),
    "operands by keyword": lambda: Composed(
        lambda m, x: (
            torch.addcmul(m.a, m.b, tensor2=x) + torch.broadcast_to(input=m.c, size=x.shape)
        ),
        a=torch.randn(N, N),
        b=torch.randn(N),
        c=torch.randn(N),
    ),
    "temperature": lambda: Composed(lambda m, x: x / m.t.exp(), t=torch.tensor(0.3)),
    "time-major inside": lambda: Composed(
        time_major,
        a=nn.Linear(N, N),
        norm=nn.LayerNorm(N),
        b=Conv1D(N, N),
        places=torch.randn(N, N),
    ),
    "frames folded into the batch": lambda: Composed(
        lambda m, x: m.norm(m.conv(x.reshape(-1, 2, 3))).reshape(x.shape),
        conv=nn.Conv1d(2, 2, 3, padding=1),
        norm=nn.GroupNorm(1, 2),
    ),
    "unused layer": lambda: Composed(lambda m, x: m.a(x), a=nn.Linear(N, N), b=nn.Linear(N, N)),
}

ON_TOKENS = {
    "padding_idx": lambda m, x: m.table(x),
    "negative padding_idx": lambda m, x: F.embedding(x, m.table.weight, padding_idx=-N),
    "tied head": lambda m, x: F.linear(m.table(x).tanh(), m.table.weight),
    "looked up twice": lambda m, x: m.table(x) * m.table(x.flip(1)),
    "positions with no batch axis": lambda m, x: m.table(x) + m.places(positions(x)),
    "positions with a batch axis of one": lambda m, x: m.table(x) + m.places(positions(x)[None]),
    "positions per example": lambda m, x: m.table(x) + m.places(positions(x).expand_as(x)),
    "positions cast like the ids": lambda m, x: m.table(x) + m.places(torch.arange(N).to(x)),
    "positions counted from ones": lambda m, x: m.table(x) + m.places(x.new_ones(N).cumsum(0)),
    "scaled positions": lambda m, x: m.table(x) + 2 * m.places(positions(x)).unsqueeze(0),
    "positions added in place": add_in_place,
    "a slice of the table's weight": lambda m, x: m.table(x) + m.places.weight[: x.shape[1]],
    "one row per example, broadcast": lambda m, x: m.table(x) + m.places(x[:, :1]),
}


@pytest.mark.parametrize("examples", [1, N])
@pytest.mark.parametrize("case", ON_FEATURES)
def test_layers(case, examples):
    torch.manual_seed(0)
    model = shaken(ON_FEATURES[case]())
    assert_exact(model, torch.randn(examples, N, N), torch.randint(N, (examples, N)))


@pytest.mark.parametrize("width", [N, 64])
@pytest.mark.parametrize("case", ON_TOKENS)
def test_embeddings(case, width):
    torch.manual_seed(0)
    table, places = nn.Embedding(width, width, padding_idx=0), nn.Embedding(9, width)
    model = shaken(Composed(ON_TOKENS[case], table=table, places=places))
    assert_exact(model, *models.tokens(N, N, N))


@settings(max_examples=60)
@given(
    dims=st.integers(1, 3),
    transposed=st.booleans(),
    groups=st.sampled_from([1, 1, 2]),
    channels=st.sampled_from([2, 12]),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([0, 1, "same", "valid", "reflect"]),
    extra=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(dims, transposed, groups, channels, kernel, stride, dilation, padding, extra):
    torch.manual_seed(0)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}
    if transposed:
        options |= {"padding": int(padding != 0), "output_padding": int(extra and stride > 1)}
    elif padding == "reflect":
        options |= {"padding": 1, "padding_mode": "reflect"}
    elif padding == "same":
        options["stride"] = 1
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    conv = kind(channels, 2 * channels, (kernel, 2, 1)[:dims], **options)
    model = Composed(lambda m, x: m.conv(x).sin().flatten(2).mean(2), conv=conv)
    assert_exact(model, torch.randn(3, channels, *(5, 4, 3)[:dims]), torch.randint(4, (3,)))


@pytest.mark.parametrize("build", [models.gpt2, models.llama])
@pytest.mark.parametrize("length", [8, 40], ids=["ghost", "formed"])
def test_language_models(build, length):
    assert_exact(*build(length))


@pytest.mark.parametrize("shape", [(5,), (1, 5)])
def test_position_ids_as_an_argument(shape):
    def loss(model, x, y, criterion=None):
        ids = positions(x).view(shape)
        return classify(partial(model, position_ids=ids), x, y, criterion)

    assert_exact(*models.gpt2(5), loss=loss)


def test_bias_only():
    model, x, y = models.gpt2()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    assert_exact(model, x, y)


@pytest.mark.parametrize("first_step", [True, False])
def test_lora(first_step):
    model, x, y = models.llama()
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    assert_exact(model if first_step else shaken(model), x, y)


def test_activation_checkpointing():
    model, x, y = models.llama()
    for block in model.model.layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert_exact(model, x, y)


def test_float64_stays_float64():
    model, x, y = models.convnet()
    assert_exact(model.double(), x.double(), y, tolerance=1e-12)
