"""QLoRA with bitsandbytes, against one example at a time through weights that are decoded."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.data import TensorDataset

from fsdp_dp import (
    CheckpointError,
    PrivacyEngine,
    UnsupportedModelError,
    language_model_loss,
    torch_compat,
)
from fsdp_dp.checkpoint.tensors import ModelState
from fsdp_dp.precision import quantized
from tests.support import chats
from tests.support import frameworks as f
from tests.support.pool import RankFailed, device
from tests.support.trainers import train
from tests.support.training import privatise, weights, wrap

slow = pytest.mark.slow
BITS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}
IDS = torch.randint(2, 41, (6, 5), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("base"), attention_bias=True, mlp_bias=True)


class Build:
    def __init__(self, base, bits, bias="none"):
        self.base, self.bits, self.bias = base, bits, bias

    def quantized(self):
        options = {"quantization_config": transformers.BitsAndBytesConfig(**BITS[self.bits])}
        return transformers.LlamaForCausalLM.from_pretrained(
            self.base, device_map=device(), **options
        )

    def decoded(self):
        from bitsandbytes import functional

        model = transformers.LlamaForCausalLM.from_pretrained(self.base).to(device())
        for name, own in self.quantized().named_parameters():
            if getattr(own, "quant_state", None) is not None:
                own = functional.dequantize_4bit(own.data, own.quant_state)
            elif own.dtype == torch.int8:
                own = functional.int8_vectorwise_dequant(own.data, own.SCB)
            model.get_parameter(name).data.copy_(own)
        return model

    def __call__(self, model=None):
        model = model or self.quantized()
        torch.manual_seed(0)
        options = {"target_modules": "all-linear", "init_lora_weights": False, "bias": self.bias}
        return get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def loss_of(model, ids):
    return language_model_loss(model(input_ids=ids.to(device())).logits, ids.to(device())).mean()


def step(build, strategy):
    model, reference = build().train(), build(build.decoded())
    # Old releases of peft round new adapters to the dtype in which the weights are stored.
    reference.load_state_dict({n: p for n, p in model.named_parameters() if p.requires_grad}, False)
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    expected = {name: parameter.detach().clone() for name, parameter in trained.items()}
    for ids in IDS:
        gradients = torch.autograd.grad(loss_of(reference, ids[None]), list(trained.values()))
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for name, gradient in zip(trained, gradients, strict=True):
            expected[name] -= gradient / norm.clamp(min=1) / len(IDS)
    model = wrap(model, strategy)
    _, optimizer, loader = privatise(model, TensorDataset(IDS), batch_size=6, criterion=None)
    loss_of(model, *next(iter(loader))).backward()
    optimizer.step()
    actual = {name: value for name, value in weights(model).items() if name in trained}
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0, check_device=False)


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("ddp", marks=slow)])
@pytest.mark.parametrize("bias", ["all", pytest.param("none", marks=slow)])
@pytest.mark.parametrize("bits", ["nf4", "int8", pytest.param("fp4", marks=slow)])
def test_a_step_is_exact(pool, base, bits, bias, strategy):
    pool.run(2, step, Build(base, bits, bias), strategy)


class SavingAll(Build):
    """Its selective checkpoints would save all, bitsandbytes' custom operations included."""

    def quantized(self):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
        )
        model = super().quantized()
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        return model


def test_a_step_is_exact_under_selective_checkpoints(pool, base):
    pool.run(2, step, SavingAll(base, "nf4"), "fsdp")


def step_on_whole_integers(build):
    with mock.patch.object(torch_compat, "fsdp_shards_integers", return_value=False):
        step(build, "fsdp")
        model = wrap(build(), "fsdp")
    assert all(isinstance(p, DTensor) == p.is_floating_point() for p in model.parameters())


def test_quantized_weights_stay_whole_where_fsdp_cannot_shard_them(pool, base):
    pool.run(2, step_on_whole_integers, Build(base, "nf4", "all"))


@slow
@pytest.mark.parametrize(("bits", "precision"), [("nf4", "bf16"), ("int8", None)])
def test_the_trainer_resumes_on_the_same_base_and_no_other(pool, tmp_path, base, bits, precision):
    options = {"build": Build(base, bits), "save_strategy": "steps", "save_steps": 2}
    options |= {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 2}
    expected = pool.run(2, f.plain_loop, "fsdp", precision, options["build"])[0]
    f.assert_same(
        pool.run(2, train, tmp_path, "fsdp", precision, **options)[0][0], expected, precision
    )
    options["resume"] = str(tmp_path / "checkpoint-2")
    f.assert_same(
        pool.run(2, train, tmp_path, "ddp", precision, **options)[0][0], expected, precision
    )
    other = chats.save_model(
        tmp_path / "other", attention_bias=True, mlp_bias=True, initializer_range=0.1
    )
    with pytest.raises(RankFailed, match="another base model"):
        pool.run(2, train, tmp_path, "fsdp", precision, **options | {"build": Build(other, bits)})


def save_and_load(base, folder):
    def private(model):
        engine = PrivacyEngine(seed=0)
        _, optimizer, _ = privatise(model, TensorDataset(IDS), engine=engine, criterion=None)
        return engine, {"module": model, "optimizer": optimizer}

    build = Build(base, "int8")
    for name, model in ("quantized", build()), ("whole", build(build.decoded())):
        engine, parts = private(model)
        engine.save_checkpoint(folder / name, **parts)
    engine, parts = private(build())
    engine.load_checkpoint(folder / "quantized", **parts)
    with pytest.raises(CheckpointError, match="another model"):
        engine.load_checkpoint(folder / "whole", **parts)


def test_a_whole_checkpoint_loads_only_into_a_model_that_is_quantized_alike(pool, base, tmp_path):
    pool.run(1, save_and_load, base, tmp_path)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS.to(device())).logits


def adopted(model):
    quantized.adopt(model)
    return model


@pytest.mark.parametrize("bits", ["nf4", "int8"])
def test_merging_adapters_into_a_copy_gives_it_new_scales_and_leaves_the_model(base, bits):
    build = Build(base, bits)
    before = logits(model := adopted(build()))
    merged = copy.deepcopy(model).merge_and_unload()
    torch.testing.assert_close(logits(merged), logits(adopted(build().merge_and_unload())))
    torch.testing.assert_close(logits(model), before)


def test_an_8_bit_model_loads_a_state_dict(base):
    build = Build(base, "int8")
    model, other = adopted(build.quantized()), adopted(build().merge_and_unload())
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(logits(model), logits(other))


def test_a_layer_under_accelerates_hook_treats_each_row_alone_too(base):
    build = Build(base, "int8")
    model = build.quantized()
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    torch.testing.assert_close(logits(adopted(model)), logits(adopted(build.quantized())))


def test_a_subclass_whose_forward_would_be_lost_is_refused():
    from bitsandbytes.nn import Linear4bit

    class Doubled(Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(UnsupportedModelError, match="forward of its own"):
        quantized.adopt(Doubled(64, 2).to(device()))


def save_sharded(build, folder):
    model = wrap(build.quantized(), "fsdp")
    model.save_pretrained(folder)
    loaded = transformers.LlamaForCausalLM.from_pretrained(folder, device_map=device())
    torch.testing.assert_close(logits(adopted(loaded)), logits(model))


@pytest.mark.parametrize("bits", ["nf4", "int8", "fp4"])
def test_a_sharded_model_without_adapters_saves_itself(pool, base, tmp_path, bits):
    pool.run(2, save_sharded, Build(base, bits), tmp_path)


@pytest.mark.parametrize("bits", ["nf4", "int8"])
def test_an_old_checkpoint_without_fingerprints_is_checked_too(base, tmp_path, bits):
    build = Build(base, bits)
    with mock.patch.object(ModelState, "prepare_to_save"):
        PrivacyEngine().save_checkpoint(tmp_path, module=build.quantized())
    PrivacyEngine().load_checkpoint(tmp_path, module=build.quantized())
    with pytest.raises(CheckpointError, match=r"another (base )?model"):
        PrivacyEngine().load_checkpoint(tmp_path, module=build().merge_and_unload())
