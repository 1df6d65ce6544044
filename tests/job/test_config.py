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
    given = ["data.path=x", *["data.labels=a,b"] * (name.startswith("distilbert"))]
    assert load_config(name, given) == load_config(path, given)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=3", r"unknown config key train\.step; did you mean train\.steps\?"),
        ("steps=3", r"did you mean train\.steps\?"),
        ("train=3", "train is a section"),
        ("train.steps", "KEY=VALUE"),
        ("train.steps=0", r"train\.steps should be greater"),
        ("privacy.max_grad_norm=nan", r"privacy\.max_grad_norm should be a finite number"),
        ("privacy.noise_multiplier=-1", r"privacy\.noise_multiplier should be greater than or"),
        ("privacy.delta=null", r"privacy\.delta is missing"),
        ("privacy.target_epsilon=null", "exactly one of"),
        ("privacy.target_epsilon=1 privacy.noise_multiplier=1", "exactly one of"),
        ("parallel.strategy=zero", "'fsdp', 'ddp' or 'hsdp'"),
        ("model.heads=5", "multiple of heads"),
        ("precision=fp16-true", "cannot train fp16 weights"),
        ("precision=fp8", "one of fp32, .*bf16"),
        ("precision=fp16 precision.loss_scaling_factor=auto", "or 'dynamic'"),
        ("precision.max_gradient_norm=1 precision.max_gradient_value=1", "exclude each other"),
        ("precision.reduce_dtype=bf16", "accept_approximate_epsilon=true"),
        ("trian.lerning_rate=1", r"did you mean train\.learning_rate\?"),
        ("lora.rank=4", "with no lora"),
        ("lora.alpha=4", "set rank"),
        ("model.name=x task=text_classification", "must be declared, and not read off the private"),
        ("data.labels=a,A", "two or more different names"),
        ("data.user_column=id", "both user_column and max_records_per_user"),
        ("data.user_column=id data.max_records_per_user=99", "must be at least data.max_records"),
        ("data.messages_column=m data.prompt_column=p", "messages_column is of no use"),
        ("data.encoding=ansi-ish", "is not known"),
        ("parallel.strategy=ddp parallel.cpu_offload=true", "cpu_offload needs"),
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
        pytest.param("a: " + "[" * 50_000, "nested 8 levels deep at most", id="deep"),
        pytest.param("#" * 200_000, "more than 100,000 characters", id="long"),
        ("data:\n  labels: [a, [b]]", "takes a list of names"),
        ("- 1", "must hold `key: value` lines"),
        ("seed: 1", r"model\.name is missing"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        load_config(str(tmp_path / "job.yaml"))


def test_lists_stay_text(tmp_path):
    text = shipped_configs()["distilbert"].read_text().replace("labels:", "labels: [no, 007]")
    (tmp_path / "job.yaml").write_text(text)
    assert load_config(str(tmp_path / "job.yaml"), ["data.path=x"]).data.labels == ["no", "007"]


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(JobError, match=r"distilgpt2, .*quickstart"):
        load_config("quickstrat")
