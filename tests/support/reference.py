"""DP-SGD's clipped sum, one example at a time in float64. It shares no code with the library."""

import copy

import torch


def example_gradients(model, loss_of, inputs, targets):
    """Return for each example its gradient, by parameter name."""
    model = copy.deepcopy(model).cpu().double()
    if getattr(getattr(model, "config", None), "_experts_implementation", None) == "grouped_mm":
        model.set_experts_implementation("eager")  # the grouped product has no float64 kernel
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = []
    for x, y in zip(inputs.cpu().split(1), targets.cpu().split(1), strict=True):
        x, y = (t.double() if t.is_floating_point() else t for t in (x, y))
        if x.is_floating_point():  # else a reentrant checkpoint would lose its gradients
            x = x.detach().requires_grad_().clone()
        model.zero_grad()
        loss_of(model, x, y).backward()
        gradients.append(
            {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in trainable.items()}
        )
    return gradients


def norm(gradient):
    return sum(float(part.double().square().sum()) for part in gradient.values()) ** 0.5


def median_norm(gradients):
    """Return a bound that clips about half of the examples."""
    return float(torch.tensor([norm(gradient) for gradient in gradients]).quantile(0.5))


def clipped_sum(gradients, bound):
    factors = [bound / max(norm(gradient), bound) for gradient in gradients]
    return {
        name: sum(f * gradient[name] for f, gradient in zip(factors, gradients, strict=True))
        for name in gradients[0]
    }


def assert_matches(actual, expected, tolerance):
    """Require each parameter's relative error to be within `tolerance`.

    A parameter whose gradient all but vanishes, such as a bias before a norm, is measured against
    a twentieth of the whole gradient instead.
    """
    assert actual.keys() == expected.keys()
    floor = norm(expected) / 20
    assert floor > 0
    for name, wanted in expected.items():
        error = float((actual[name].double() - wanted).norm()) / max(float(wanted.norm()), floor)
        assert error <= tolerance, f"{name} is off by {error:.2e}"
