"""The one precision setting, in every strategy."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from benchmarks.traffic import collectives
from fsdp_dp import FSDP2Wrapper, PrivacyEngine
from fsdp_dp.clipping.gradients import per_parameter
from fsdp_dp.precision import models as precision_models
from fsdp_dp.precision.layers import choose_layers
from fsdp_dp.precision.setting import Precision
from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import (
    assert_exact,
    classify,
    on_ranks,
    private_sums,
    privatise,
    wrap,
)


@pytest.mark.parametrize(
    ("dtype", "mixed", "spellings"),
    [
        (
            "bfloat16",
            True,
            [torch.bfloat16, "bf16", "BFloat16", "bf16-mixed", {"fp16_type": "bf16"}],
        ),
        ("bfloat16", False, ["bf16-true"]),
        ("float16", True, [torch.half, "fp16", "16-mixed", 16, {"dtype": 16, "fp16_type": "half"}]),
        ("float32", True, [torch.float32, "fp32", 32, {"dtype": "fp16", "enabled": False}]),
    ],
)
def test_spellings(dtype, mixed, spellings):
    for setting in map(Precision.read, spellings):
        assert (setting.dtype, setting.mixed) == (dtype, mixed)
        assert setting.loss_scaling_factor == ("dynamic" if dtype == "float16" else None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *((bad, "one of fp32, .*bf16, .*fp16") for bad in ("fp8", "bf16-x", torch.int8, 8, True)),
        ({"dtpye": "bf16"}, "did you mean dtype"),
        ({"dtype": "bf16", "fp16_type": "fp16"}, "disagree"),
        ({"fp16_type": "fp32"}, "names the half type"),
        ({"enabled": "no"}, "True or False"),
        ({"loss_scaling_factor": "auto"}, "or 'dynamic'"),
        ({"loss_scaling_factor": 0}, "must be positive"),
        ({"loss_scaling_factor": 8, "min_loss_scale": 2}, "needs loss_scaling_factor='dynamic'"),
        ({"initial_loss_scale": 2, "min_loss_scale": 4}, "must lie between"),
        ({"steps_per_increase": 0.5}, "whole number"),
        ({"max_gradient_norm": math.nan}, "must be positive"),
        ({"max_gradient_value": -1}, "must be positive"),
        ({"max_gradient_norm": 1, "max_gradient_value": 1}, "exclude each other"),
        ({"matmul_precision": "low"}, "'highest', 'high', 'medium'"),
        ({"reduce_dtype": "int8"}, "reduce_dtype must be"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(ValueError, match=message):
        Precision.read(setting)


def test_fallbacks_warn(monkeypatch):
    with pytest.warns(UserWarning, match="Cerebras"):
        assert Precision.read("cbfloat16").dtype == "bfloat16"
    with pytest.warns(UserWarning, match="uses no loss scaler"):
        assert not Precision.read({"dtype": "bf16", "loss_scaling_factor": 8}).loss_scaling_factor
    monkeypatch.setattr(precision_models, "_runs", lambda dtype, _: dtype != torch.float16)
    with pytest.warns(UserWarning, match="cannot run float16; bfloat16 is used"):
        model, optimizer, _, _ = privatise(wrap(models.mlp()[0], "single"), precision="fp16")
    assert model(torch.ones(1, 8, device=device())).dtype == torch.bfloat16
    assert optimizer.loss_scale == 1


@pytest.mark.parametrize(
    "selection",
    [
        "norms",
        "*norm",
        ["model.norm", "*_layernorm"],
        LlamaRMSNorm,
        lambda module: "Norm" in type(module).__name__,
        lambda name, _: name.endswith("norm"),
    ],
)
def test_ways_to_choose_high_precision_layers(selection):
    model = models.llama()[0]
    norms = {module for module in model.modules() if isinstance(module, LlamaRMSNorm)}
    assert set(choose_layers(model, selection)) == norms
    assert len(norms) == 5


def with_setting(strategy, setting):
    return {"private": {"precision": setting}} if strategy == "single" else {"precision": setting}


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
@pytest.mark.parametrize("build", [models.convnet, models.llama])
@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true", "fp16-mixed", "fp16-true"])
def test_every_mode_matches_the_loop(pool, mode, build, strategy):
    setting = {"dtype": mode, "high_precision_layers": "norms"}
    setting |= {"loss_scaling_factor": 256} if "fp16" in mode else {}
    assert_exact(
        *build(),
        run=private_sums if strategy == "single" else on_ranks(pool, 2),
        tolerance=2e-2 if "bf16" in mode else 3e-3,
        strategy=strategy,
        **with_setting(strategy, setting),
    )


def dtypes(strategy, mode):
    seen, setting = {}, {"dtype": mode, "high_precision_layers": "norms"}
    model, x, y = models.llama()
    model = wrap(model, strategy, precision=setting)
    model.lm_head.register_forward_hook(lambda _, __, output: seen.update(computed=output.dtype))
    model, optimizer, criterion, _ = privatise(model)
    original = per_parameter.add_weighted

    def spy(out, left, right, weights):
        seen.setdefault("kept", set()).update([left.dtype, right.dtype])
        seen["summed"] = out.dtype
        original(out, left, right, weights)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(per_parameter, "add_weighted", spy)
        classify(model, x.to(device()), y.to(device()), criterion).backward()
    optimizer.step()
    head, norm = model.lm_head.weight, model.model.norm.weight
    return seen | {"weight": head.dtype, "grad": head.grad.dtype, "norm": norm.dtype}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true"])
def test_the_table_of_dtypes(pool, strategy, mode):
    half, full = torch.bfloat16, torch.float32
    stored = half if mode == "bf16-true" else full
    expected = {"computed": half, "kept": {half}, "summed": full, "norm": full}
    assert pool.run(2, dtypes, strategy, mode)[0] == expected | {"weight": stored, "grad": stored}


@pytest.mark.parametrize("layout", [("single", 1), ("ddp", 2), ("fsdp", 2), ("hsdp", 4)], ids=str)
@pytest.mark.parametrize("key", ["max_gradient_norm", "max_gradient_value"])
def test_the_noised_gradient_is_capped_as_a_whole(pool, layout, key):
    (strategy, world), (model, x, y) = layout, models.mlp()
    run = private_sums if strategy == "single" else on_ranks(pool, world)
    free = private_sums(model, x, y, 1.0, private={"noise_multiplier": 1.0})[0]
    options = with_setting(strategy, {key: 0.05})
    options["private"] = options.get("private", {}) | {"noise_multiplier": 1.0}
    limit = 0.05 * len(x)
    factor = limit / reference.norm(free)
    capped = {n: g * factor if "norm" in key else g.clamp(-limit, limit) for n, g in free.items()}
    assert reference.norm(capped) < reference.norm(free) / 2
    for actual in run(model, x, y, 1.0, strategy, **options)[::3]:
        torch.testing.assert_close(actual, capped, atol=1e-5, rtol=1e-4)


def test_the_matmul_level_is_set_but_spares_the_norms(monkeypatch):
    levels, original = [], torch.bmm

    def spy(*args, **kwargs):
        backends = torch.backends
        levels.extend([backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision])
        return original(*args, **kwargs)

    monkeypatch.setattr(torch, "bmm", spy)
    try:
        private_sums(*models.mlp(), 1.0, private={"precision": {"matmul_precision": "medium"}})
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(levels) == {"ieee"}


def test_a_second_setting_is_refused():
    model = privatise(wrap(models.mlp()[0], "single"), precision="bf16")[0]
    privatise(model, precision="bf16")
    with pytest.raises(ValueError, match="already has its precision"):
        privatise(model, precision="fp16")


def policy_and_setting():
    with pytest.raises(ValueError, match="not in both"):
        FSDP2Wrapper(nn.Linear(2, 2), mp_policy=MixedPrecisionPolicy(), precision="bf16")
    with pytest.raises(ValueError, match="already has its precision"):
        privatise(wrap(nn.Linear(2, 2), "fsdp"), precision="bf16")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    with pytest.warns(UserWarning, match="no true bound"):
        privatise(FSDP2Wrapper(nn.Linear(2, 2).to(device()), mp_policy=policy))


def test_a_policy_beside_a_setting(pool):
    pool.run(2, policy_and_setting)


@pytest.mark.parametrize("bound", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("layout", [("ddp", 2), ("fsdp", 2), ("hsdp", 4)], ids=str)
@pytest.mark.parametrize("reduce_dtype", ["bf16", "fp16"])
def test_half_precision_on_the_wire_neither_overflows_nor_changes_the_noise(
    pool, reduce_dtype, layout, bound
):
    (strategy, world), (model, x, y) = layout, models.mlp()
    private = {"noise_multiplier": 0.1, "clipping": "automatic"}
    expected = private_sums(model, x, y, bound, private=private)[0]
    setting = {"reduce_dtype": reduce_dtype, "accept_approximate_epsilon": True}
    found = on_ranks(pool, world)(model, x, y, bound, strategy, private=private, precision=setting)
    for actual in found[::3]:
        reference.assert_matches(actual, expected, 1e-2 if reduce_dtype == "bf16" else 1e-3)


def reduced_bytes(strategy, reduce_dtype):
    setting = {"reduce_dtype": reduce_dtype, "accept_approximate_epsilon": True}
    model, optimizer, _, _ = privatise(wrap(nn.Linear(100, 100), strategy, precision=setting))

    def step():
        model(torch.ones(1, 100, device=device())).sum().backward()
        optimizer.step()

    step()
    return sum(size for name, size in collectives(step) if "reduce" in name)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_half_precision_halves_the_bytes(pool, strategy):
    for name, size in [("fp32", 4), ("bf16", 2), ("fp16", 2)]:
        assert 0 <= pool.run(2, reduced_bytes, strategy, name)[0] - 10100 * size < 128


def epsilon_needs_acceptance():
    engine, (model, x, y) = PrivacyEngine(secure_mode=True), models.mlp()
    model = wrap(model, "ddp", precision={"reduce_dtype": "bf16"})
    with pytest.warns(UserWarning, match="no true bound"):
        model, optimizer, criterion, loader = privatise(model, engine=engine, noise_multiplier=1.0)
    for _ in loader:
        classify(model, x[:2].to(device()), y[:2].to(device()), criterion).backward()
        optimizer.step()
    with pytest.raises(ValueError, match="accept_approximate_epsilon=True"):
        engine.get_epsilon(1e-5)
    calibrate = partial(engine.make_private_with_epsilon, target_epsilon=9, target_delta=1e-5)
    with pytest.raises(ValueError, match="accept_approximate_epsilon=True"):
        calibrate(module=model, optimizer=optimizer, data_loader=loader, steps=1, max_grad_norm=1)
    return engine.get_epsilon(1e-5, accept_approximate_epsilon=True)


def test_rounded_sums_give_no_epsilon_unless_it_is_accepted(pool):
    assert pool.run(2, epsilon_needs_acceptance)[0] == pytest.approx(4.377, abs=0.01)


def test_fp32_widens_a_half_precision_model():
    model = privatise(wrap(models.mlp()[0].bfloat16(), "single"), precision="fp32")[0]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_adam_on_fp16_weights_is_refused():
    model = models.mlp()[0]
    with pytest.raises(ValueError, match="eps = 1e-08 is zero in fp16"):
        privatise(model, optimizer=torch.optim.Adam(model.parameters()), precision="fp16-true")
    assert model[0].weight.dtype == torch.float32
