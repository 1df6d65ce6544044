"""The keys of a job's config, with their types and defaults."""

import math
import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fsdp_dp.precision.setting import Precision

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[str, Field(min_length=1)]

BYTE_TRANSFORMER = "byte-transformer"
TANH_CNN = "tanh-cnn"
PYTHON_REFERENCE = "builtin:python-reference"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(_Section):
    name: Text  # BYTE_TRANSFORMER, TANH_CNN, or a Hugging Face model's name or folder
    width: Count = 64  # these three shape the byte transformer
    layers: Count = 2
    heads: Count = 4

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width, {self.width}, must be a multiple of heads, {self.heads}")
        return self


class DataConfig(_Section):
    path: Text  # a text file with one record a line, an IDX file of images, or PYTHON_REFERENCE
    eval_path: Text | None = None  # held-out records; without it they are split off `path`
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    max_length: Annotated[int, Field(ge=2)] = 128  # tokens; the rest of a record is cut off
    classes: Annotated[int, Field(ge=2)] | None = None  # stated, as the data may not reveal it


class TrainConfig(_Section):
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count  # expected, over all ranks
    max_physical_batch_size: Count = 64  # per rank
    learning_rate: Positive
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # after the warm-up
    optimizer: Literal["adamw", "sgd"] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0

    def total_steps(self, records: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * records / self.batch_size)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of steps and epochs")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError("momentum needs optimizer: sgd")
        return self


class PrivacyConfig(_Section):
    target_epsilon: Positive | None = None
    noise_multiplier: Positive | None = None
    delta: Fraction
    max_grad_norm: Positive
    accountant: Literal["prv", "rdp", "gdp"] = "prv"
    max_epsilon: Positive | None = None  # a hard budget: training ends before it is passed

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if (self.target_epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("set exactly one of target_epsilon and noise_multiplier")
        return self


class CheckpointConfig(_Section):
    every: Count | None = None  # steps; a job that is told to stop saves in any case


class ParallelConfig(_Section):
    strategy: Literal["fsdp", "ddp"] = "fsdp"


class PrecisionConfig(_Section):
    """The keys of the library's precision setting, which checks them. None is its default."""

    dtype: Text | None = None  # the default is bf16
    enabled: bool = True
    fp16_type: Text | None = None
    high_precision_layers: Text = (
        "norms"  # name patterns or "norms", with commas between; or "none"
    )
    loss_scaling_factor: Annotated[float | str, Field(union_mode="left_to_right")] | None = None
    initial_loss_scale: float | None = None
    steps_per_increase: int | None = None
    min_loss_scale: float | None = None
    max_loss_scale: float | None = None
    log_loss_scale: bool = False
    max_gradient_norm: float | None = None
    max_gradient_value: float | None = None
    matmul_precision: Text | None = None
    reduce_dtype: Text | None = None
    accept_approximate_epsilon: bool = False

    def setting(self) -> dict[str, Any]:
        layers = [entry.strip() for entry in self.high_precision_layers.split(",")]
        return self.model_dump() | {
            "dtype": self.dtype or self.fp16_type or "bf16",
            "high_precision_layers": [entry for entry in layers if entry != "none"],
        }

    def checked(self) -> Precision:
        with warnings.catch_warnings(action="ignore"):  # the model's wrapper gives them
            return Precision.read(self.setting())

    @model_validator(mode="after")
    def _check_setting(self) -> Self:
        if self.checked().dtype == "float16" and not self.checked().mixed:
            raise ValueError("AdamW cannot run on fp16 weights; use fp16, or bf16-true")
        if self.checked().reduce_dtype != "float32" and not self.accept_approximate_epsilon:
            raise ValueError(
                f"with reduce_dtype {self.reduce_dtype}, ε is no true bound; reduce in fp32, or "
                "set precision.accept_approximate_epsilon=true"
            )
        return self


class Config(_Section):
    version: Annotated[int, Field(ge=1, le=1)] = 1  # of this format
    output_dir: Text | None = None  # the default is a new folder under runs/
    nproc: Count | None = None  # the default is one rank per GPU, or two on the CPU
    seed: Seed | None = None  # without it the key is the system's
    task: Literal["causal_lm", "image_classification"] = "causal_lm"
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    privacy: PrivacyConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    precision: PrecisionConfig = PrecisionConfig()

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        images = self.task == "image_classification"
        if images != (self.model.name == TANH_CNN):
            raise ValueError(f"task image_classification and model.name {TANH_CNN} go together")
        if images != (self.data.classes is not None):
            raise ValueError("set data.classes for image_classification, and for no other task")
        return self


class AuditSettings(_Section):
    nproc: Count | None = None
    strategy: Literal["fsdp", "ddp", "hsdp"] = "fsdp"
    precision: Text = "fp32"
    noise_multiplier: Positive = 1.5
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    steps: Count = 4
    canaries: Annotated[int, Field(ge=2)] = 200_000
    delta: Fraction = 1e-3
    confidence: Fraction = 0.95
    seed: Seed | None = None

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        with warnings.catch_warnings(action="ignore"):
            Precision.read(self.precision)
        return self
