"""Each FSDP option that a user has set and that has no effect is named, and no other."""

import os
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, MixedPrecisionPolicy
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine
from fsdp_dp.integrations import fsdp_options
from tests.support import frameworks as f
from tests.support.trainers import accelerator_for, trainer_for


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"FSDP_DP_TRACEBACK": "1"})


def named_by(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **options)
    found = (re.search("FSDP options: (.*?)[.]", str(warning.message)) for warning in caught)
    return [name for match in found if match for name in match[1].split(", ")]


def named_for(plugin=None, precision="no", parallelism=None):
    """The accelerator stands for one on several GPUs, as only that keeps its plugin."""
    if plugin is not None and precision != "no":
        plugin.set_mixed_precision(precision)
    state = SimpleNamespace(fsdp_plugin=plugin)
    accelerator = SimpleNamespace(
        state=state, mixed_precision=precision, parallelism_config=parallelism
    )
    return named_by(fsdp_options.warn_of_ignored, accelerator)


def plugin_with(**options):
    from accelerate import FullyShardedDataParallelPlugin

    return FullyShardedDataParallelPlugin(**{"fsdp_version": 2} | options)


def launch_with(*flags):
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    usual = "--use_fsdp", "--fsdp_version=2", "--num_processes=2", "--num_machines=1"
    others = "--machine_rank=0", "--mixed_precision=no", "--dynamo_backend=no"
    args = launch_command_parser().parse_args([*usual, *others, *flags, "script.py"])
    os.environ.update(prepare_multi_gpu_env(args))


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], []),
        (["--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP"], []),
        (["--fsdp_offload_params=true"], ["fsdp_offload_params"]),
        (["--fsdp_reshard_after_forward=false"], ["fsdp_reshard_after_forward"]),
        (["--fsdp_state_dict_type=FULL_STATE_DICT"], ["fsdp_state_dict_type"]),
        (["--fsdp_transformer_layer_cls_to_wrap=Block"], ["fsdp_transformer_cls_to_wrap"]),
        (
            ["--fsdp_auto_wrap_policy=SIZE_BASED_WRAP", "--fsdp_min_num_params=9"],
            ["fsdp_auto_wrap_policy", "fsdp_min_num_params"],
        ),
    ],
)
def test_the_launchers_options_are_named_once(monkeypatch, flags, names):
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda _: False)
    launch_with(*flags)
    assert named_for() == named_for(plugin_with()) == names


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_plugins_defaults_are_not_named(version, precision):
    assert named_for(plugin_with(fsdp_version=version), precision) == []


@pytest.mark.parametrize(
    ("version", "name", "value"),
    [
        (2, "cpu_offload", True),
        (1, "cpu_offload", True),
        (2, "reshard_after_forward", False),
        (1, "sharding_strategy", "HYBRID_SHARD"),
        (2, "activation_checkpointing", True),
        (2, "auto_wrap_policy", lambda *_: True),
        (2, "ignored_modules", [nn.ReLU()]),
        (2, "mixed_precision_policy", MixedPrecisionPolicy(torch.float16)),
        (2, "state_dict_type", "FULL_STATE_DICT"),
        (1, "state_dict_config", FullStateDictConfig()),
        (1, "forward_prefetch", True),
        (1, "limit_all_gathers", False),
    ],
)
def test_a_plugins_options_are_named(version, name, value):
    assert named_for(plugin_with(fsdp_version=version, **{name: value}), "bf16") == [name]


def test_a_mesh_of_the_accelerators_is_named():
    assert named_for(parallelism=object()) == ["parallelism_config"]


def in_both_frameworks(folder):
    from fsdp_dp.integrations.accelerate import prepare_private

    with f.as_under_torchrun():
        config = {"min_num_params": 9, "cpu_offload": True, "reshard_after_forward": True}
        assert named_by(trainer_for, folder, "fsdp") == []
        named = named_by(trainer_for, folder, "fsdp", fsdp_config=config)
        assert named == ["cpu_offload", "min_num_params"]
        assert named_by(trainer_for, folder, "ddp", fsdp_config="fsdp.json") == ["fsdp_config"]

        accelerator, model = accelerator_for(), nn.Linear(2, 2)
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")
        run = {"module": model, "optimizer": f.optimizer_for(model), "max_grad_norm": 1}
        run |= {"data_loader": DataLoader(torch.ones(4, 2), 2), "noise_multiplier": 1}
        named = named_by(prepare_private, accelerator, PrivacyEngine(seed=0), **run)
        assert named == ["fsdp_offload_params"]


def test_the_trainer_and_accelerate_both_warn(pool, tmp_path):
    pool.run(2, in_both_frameworks, tmp_path)
