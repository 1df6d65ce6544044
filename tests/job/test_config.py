import pytest

from fsdp_dp.job.config import load_config, shipped_configs
from fsdp_dp.job.errors import JobError


def test_overrides_are_typed_by_their_key():
    config = load_config(
        "quickstart",
        ["train.steps=7", "privacy.delta=1e-6", "output_dir=007", "data.path=a=b; $(c).txt"],
    )
    assert (config.train.steps, config.privacy.delta) == (7, 1e-6)
    assert (config.output_dir, config.data.path) == ("007", "a=b; $(c).txt")


def test_precision_keys_become_the_librarys_setting():
    keys = ["precision=16-mixed", "precision.loss_scaling_factor=1e3"]
    keys += ["precision.high_precision_layers=norms, *.head"]
    setting = load_config("quickstart", keys).precision.checked()
    assert (setting.dtype, setting.loss_scaling_factor) == ("float16", 1000)
    assert setting.high_precision_layers == ["norms", "*.head"]
    assert (
        load_config("quickstart", ["precision.enabled=off"]).precision.checked().dtype == "float32"
    )


def test_a_noise_multiplier_replaces_the_files_target():
    privacy = load_config("quickstart", ["privacy.noise_multiplier=2"]).privacy
    assert (privacy.noise_multiplier, privacy.target_epsilon) == (2, None)


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_and_by_path(name):
    path = str(shipped_configs()[name])
    assert load_config(name, ["data.path=x"]) == load_config(path, ["data.path=x"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=3", r"unknown config key train\.step; did you mean train\.steps\?"),
        ("steps=3", r"did you mean train\.steps\?"),
        ("train=3", "train is a section"),
        ("train.steps", "KEY=VALUE"),
        ("train.steps=0", r"train\.steps should be greater"),
        ("privacy.max_grad_norm=nan", r"privacy\.max_grad_norm should be a finite number"),
        ("privacy.noise_multiplier=-1", r"privacy\.noise_multiplier should be greater than 0"),
        ("privacy.delta=null", r"privacy\.delta is missing"),
        ("privacy.target_epsilon=null", "exactly one of"),
        ("privacy.target_epsilon=1 privacy.noise_multiplier=1", "exactly one of"),
        ("parallel.strategy=zero", "'fsdp' or 'ddp'"),
        ("model.heads=5", "multiple of heads"),
        ("precision=fp16-true", "AdamW cannot run on fp16"),
        ("precision=fp8", "one of fp32, .*bf16"),
        ("precision=fp16 precision.loss_scaling_factor=auto", "or 'dynamic'"),
        ("precision.max_gradient_norm=1 precision.max_gradient_value=1", "exclude each other"),
        ("precision.reduce_dtype=bf16", "accept_approximate_epsilon=true"),
        ("version=2", "version should be less than or equal to 1"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(JobError, match=message):
        load_config("quickstart", overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("privacy:\n  detla: 1e-5", r"line 2: unknown config key privacy\.detla; did you mean"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: [1]", "single value"),
        ("seed: 1\n\ttrain: 2", "line 2: not valid YAML"),
        ("- 1", "must hold `key: value` lines"),
        ("seed: 1", r"model\.name is missing"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        load_config(str(tmp_path / "job.yaml"))


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(JobError, match=r"distilgpt2, .*quickstart"):
        load_config("quickstrat")
