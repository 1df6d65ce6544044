"""Random chains of parts are exact, or refused if, and only if, one of the parts mixes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_dp import UnsupportedModelError
from tests.support import zoo
from tests.support.models import Composed, shaken
from tests.support.training import assert_exact
from tests.support.zoo import N

MIXERS = {
    "centred": lambda x: x - x.mean(0),
    "scaled, with no gradient": lambda x: x / x.detach().abs().mean(),
    "softmax": lambda x: x.softmax(0) * x,
    "neighbour": lambda x: x + x.roll(1, 0),
    "nearest": lambda x: x + x[x.detach().sum((1, 2)).argmax()],
}
WRAPPERS = {
    "plain": lambda part, x: part(x),
    "twice": lambda part, x: part(x + part(x).tanh()),
    "axes swapped": lambda part, x: part(x.mT).mT,
    "two rows an example": lambda part, x: part(torch.cat([x, -x])).unflatten(0, (2, -1)).sum(0),
    "checkpointed": lambda part, x: checkpoint(part, x, use_reentrant=False),
}


def chain(m, x):
    for number, (part, wrapper) in enumerate(zip(m.parts, m.wrappers, strict=True)):
        x = x + WRAPPERS[wrapper](part, x).tanh()
        if m.mixer and number == m.mixer[1] % len(m.parts):
            x = MIXERS[m.mixer[0]](x)
    return x


@settings(max_examples=120)
@given(
    parts=st.lists(
        st.tuples(st.sampled_from(list(zoo.CASES)), st.sampled_from(list(WRAPPERS))),
        min_size=1,
        max_size=3,
    ),
    mixer=st.none() | st.none() | st.tuples(st.sampled_from(list(MIXERS)), st.integers(0, 2)),
    examples=st.sampled_from([2, 3, N]),
    frozen=st.sampled_from([0, 0, 0.5]),
    seed=st.integers(0, 1000),
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_exact_or_refused(parts, mixer, examples, frozen, seed):
    def build():
        torch.manual_seed(seed)
        layers = nn.ModuleList(zoo.CASES[name]() for name, _ in parts)
        model = Composed(chain, parts=layers, wrappers=[w for _, w in parts], mixer=mixer)
        for parameter in model.parameters():
            parameter.requires_grad_(bool(torch.rand(()) >= frozen))
        return shaken(nn.Sequential(model, nn.Linear(N, N))).double()

    torch.manual_seed(seed)
    x, y = torch.randn(examples, N, N).double(), torch.randint(N, (examples, N))
    if mixer is None:
        assert_exact(build, x, y, general=None, tolerance=1e-9)
    else:
        with pytest.raises(UnsupportedModelError, match="mixes examples"):
            assert_exact(build, x, y, general=None)
