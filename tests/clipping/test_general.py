"""The general path, and the rules with which users avoid it."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from fsdp_dp import UnsupportedModelError, register_rule
from tests.support import reference, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import (
    assert_exact,
    classify,
    on_ranks,
    private_sums,
    privatise,
    wrap,
)
from tests.support.zoo import N


def batch():
    torch.manual_seed(1)
    return torch.randn(N, N, N), torch.randint(N, (N, N))


def test_one_warning_names_the_parameters_and_the_cost():
    model = wrap(zoo.build("custom_function", "products", "einsum_of_three"), "single")
    model, optimizer, criterion, _ = privatise(model)
    x, y = (t.to(device()) for t in batch())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for examples in (6, 1, 3, 6):
            classify(model, x[:examples], y[:examples], criterion).backward()
            optimizer.step()
    (warning,) = (each for each in caught if "no amplification" not in str(each.message))
    assert "uses 0.v, 2.v, 2.w. " in str(warning.message)
    assert "once more for every example" in str(warning.message)


@pytest.mark.filterwarnings("ignore:An example's loss or gradient is not finite")
@pytest.mark.parametrize("strategy", ["single", "fsdp"])
@pytest.mark.parametrize(
    "case",
    [
        "custom_function",
        "a_layer_on_shared_rows",
        "checkpointed_on_the_general_path",
        "experts_in_a_list",
        "sorted_by_a_list",
        "parametrized",
        "lstm",
    ],
)
def test_an_example_that_is_not_finite_leaves_the_others_alone(pool, case, strategy):
    model, (x, y) = partial(zoo.build, case), batch()
    gradients = reference.example_gradients(model(), classify, x[1:], y[1:])
    x[0, 0, 0] = torch.nan
    run = private_sums if strategy == "single" else on_ranks(pool, 2)
    for update in run(model, x, y, 0.5, strategy, general=None):
        reference.assert_matches(update, reference.clipped_sum(gradients, 0.5), 1e-5)


@pytest.mark.filterwarnings("ignore:An example's loss or gradient is not finite")
def test_setting_an_example_aside_keeps_the_others_dropout():
    model, (x, y) = zoo.build("custom_function").insert(0, nn.Dropout()), batch()
    y[0] = -100
    found = []
    for poison in (0.0, torch.nan):
        x[0] = poison
        torch.manual_seed(2)
        found.append(private_sums(model, x, y, 0.5, general=True))
    torch.testing.assert_close(*found)


def on_sparse_rows(m, x):
    rows = x.detach().relu().to_sparse()
    return m.out(m.a(rows).tanh() + torch.addmm(m.b.bias, rows, m.b.weight.T))


def test_a_linear_layer_on_a_sparse_input_is_exact():
    torch.manual_seed(0)
    model = Composed(on_sparse_rows, a=nn.Linear(5, 5), b=nn.Linear(5, 5), out=nn.Linear(5, 3))
    assert_exact(model, torch.randn(4, 5), torch.randint(3, (4,)), general=True)


def test_inputs_still_get_their_gradients():
    model, (x, y) = wrap(zoo.build("custom_function"), "single"), batch()
    x, y = x.to(device()).requires_grad_(), y.to(device())
    (expected,) = torch.autograd.grad(classify(model, x, y), x)
    privatise(model)
    with pytest.warns(UserWarning, match="No fast rule"):
        classify(model, x, y).backward()
    torch.testing.assert_close(x.grad, expected)
    assert all(parameter.grad is None for parameter in model.parameters())


class Scale(zoo.Opaque):
    pass


@register_rule(Scale)
def scale_rule(gradient, x, weight):
    return None, (gradient * x).flatten(1, -2).sum(1)


@torch.library.custom_op("fsdp_dp_tests::gate", mutates_args=())
def gate(x: torch.Tensor, weight: torch.Tensor, power: int) -> torch.Tensor:
    return x * weight**power


def gate_backward(ctx, gradient):
    x, weight = ctx.saved_tensors
    return gradient * weight**2, (gradient * x).sum((0, 1)) * 2 * weight, None


gate.register_autograd(
    gate_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)


@register_rule(gate)
def gate_rule(gradient, x, weight, power):
    return None, (gradient * x).flatten(1, -2).sum(1) * power * weight ** (power - 1)


def with_own_operations(m, x):
    time_major = Scale.apply(m.a(x).transpose(0, 1), m.v.exp())
    return gate(time_major.transpose(0, 1), m.w, 2)


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
def test_registered_rules_replace_the_general_path(pool, strategy):
    x, y = batch()
    block = Composed(with_own_operations, a=zoo.linear(), v=zoo.vector(), w=zoo.vector())
    run = private_sums if strategy == "single" else on_ranks(pool, 2)
    assert_exact(nn.Sequential(block), x, y, run=run, strategy=strategy, general=False)


def test_a_rule_that_sums_over_the_examples():
    class Careless(zoo.Opaque):
        pass

    register_rule(Careless)(lambda gradient, x, weight: (None, (gradient * x).sum((0, 1, 2))))
    model = Composed(lambda m, x: Careless.apply(x, m.v), v=zoo.vector())
    with pytest.raises(UnsupportedModelError, match=r"Careless must return the shape \(6, 6\).*v"):
        private_sums(model, *batch(), 1.0)


@pytest.mark.parametrize("operation", [nn.Linear, lambda x: x, "linear"])
def test_only_operations_take_rules(operation):
    with pytest.raises(TypeError, match=r"takes a torch\.autograd\.Function"):
        register_rule(operation)
