"""Types and defaults: of a config's keys, and of `generate`'s and `audit`'s flags."""

import codecs
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from fsdp_dp.check import in_bytes
from fsdp_dp.job import templates
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.plugins import names_function
from fsdp_dp.precision.setting import KEYS, Precision

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[str, Field(min_length=1)]


def _listed(value: Any) -> Any:
    """Read `a, b` and `[a, b]` as a list."""
    if not isinstance(value, str):
        return value
    return [
        entry.strip().strip("'\"") for entry in value.removeprefix("[").removesuffix("]").split(",")
    ]


def _size(value: Any) -> Any:
    return in_bytes("it", value)


def _count_or_auto(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError(f"it must be a whole number from 1 up, or auto, got {value!r}") from None


def _delimiter(value: Any) -> Any:
    character = "\t" if value in ("tab", "\\t") else value
    if not isinstance(character, str) or len(character) != 1 or character in '"\r\n':
        raise ValueError(f"it must be one character, or tab, got {value!r}")
    return character


Delimiter = Annotated[str, BeforeValidator(_delimiter)]
CountOrAuto = Annotated[Count | Literal["auto"], WrapValidator(_count_or_auto)]
Size = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_size)]
Names = Annotated[list[Text], BeforeValidator(_listed)]
LIST_KEYS = ("data.labels", "lora.targets", "precision.high_precision_layers", "report_to")

BYTE_TRANSFORMER = "byte-transformer"
TANH_CNN = "tanh-cnn"
PYTHON_REFERENCE = "builtin:python-reference"
_TASKS_OF_BUILT_IN = {BYTE_TRANSFORMER: ["causal_lm", "dpo"], TANH_CNN: ["image_classification"]}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(_Section):
    name: Text  # BYTE_TRANSFORMER, TANH_CNN, module:function, or Hugging Face's name or folder
    tokenizer: Text | None = None  # the default is a pretrained model's own, or else bytes
    quantization: Literal["4bit", "8bit"] | None = None  # of the frozen weights under adapters
    width: Count = 64  # these three shape the byte transformer
    layers: Count = 2
    heads: Count = 4

    @property
    def pretrained(self) -> bool:
        return self.name not in (BYTE_TRANSFORMER, TANH_CNN) and not names_function(self.name)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width, {self.width}, must be a multiple of heads, {self.heads}")
        return self


class LoraConfig(_Section):
    rank: Count | None = None  # without it, all weights are trained
    alpha: Positive | None = None  # the default is twice the rank
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Names | None = None  # the default is every linear layer but the head

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.dropout or self.targets):
            raise ValueError("set rank, or else none of this section's keys")
        return self


class DataConfig(_Section):
    path: Text  # a file, a folder, module:function or PYTHON_REFERENCE
    eval_path: Text | None = None  # held-out records; without it they are split off `path`
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    max_length: Annotated[int, Field(ge=2)] = 128  # tokens; the rest of a record is cut off
    labels: Names | None = None  # stated, and so public, as the data may not reveal them
    classes: Annotated[int, Field(ge=2, le=10**6)] | None = None  # for the labels 0, 1 and so on
    text_column: Text = "text"
    prompt_column: Text | None = None
    prompt_template: Text | None = None  # in place of prompt_column
    completion_column: Text | None = None
    messages_column: Text | None = None
    label_column: Text = "label"
    image_column: Text = "image"
    chosen_column: Text = "chosen"
    rejected_column: Text = "rejected"
    tokens_column: Text = "tokens"
    tags_column: Text = "tags"
    user_column: Text | None = None  # makes the person the unit of privacy
    max_records_per_user: Count | None = None
    format: Literal["text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx"] | None = None
    sheet: Text | None = None  # of a workbook that has several
    delimiter: Delimiter | None = None  # by default, the one that the header has
    skip_rows: Annotated[int, Field(ge=0)] | None = None  # at the top; a header comes right after
    extra_fields: Literal["refuse", "join", "skip"] = "refuse"  # beyond the named columns
    encoding: Text | None = None  # of a file with no byte-order mark; the default is UTF-8
    quotes: bool | None = None  # whether they enclose fields; by default, unless in doubt
    skip_empty: bool = False  # whether a row with an empty value is skipped, and not refused

    @property
    def label_names(self) -> list[str]:
        return self.labels or [str(number) for number in range(self.classes or 0)]

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.labels and self.classes:
            raise ValueError("set labels or classes, not both")
        if self.labels is not None:
            different = len({label.casefold() for label in self.labels})
            if different < 2 or different < len(self.labels):
                raise ValueError("labels must be two or more different names")
        if self.prompt_template and (
            self.prompt_column or not templates.columns_in(self.prompt_template)
        ):
            raise ValueError("prompt_template names columns as {name}, in place of prompt_column")
        if (self.user_column is None) != (self.max_records_per_user is None):
            raise ValueError("to protect people, set both user_column and max_records_per_user")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"encoding {self.encoding} is not known; try cp1252") from None
        return self


class TrainConfig(_Section):
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count  # expected, over all ranks
    max_physical_batch_size: CountOrAuto = 64  # per rank
    max_physical_tokens: Count | None = None  # per rank, with the padding
    sort_by_length: bool = True
    chunked_loss: bool = True
    compile: bool = False
    learning_rate: Positive
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # after the warm-up
    optimizer: Literal["adamw", "sgd"] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    ema: Fraction | None = None  # the decay of the average that is evaluated and exported
    views: Count = 1  # of an image, whose gradients are averaged before the clip
    flip: bool = False  # these two make each view at random
    shift: Annotated[int, Field(ge=0)] = 0  # pixels at most, along each axis
    dpo_beta: Positive = 0.1  # how firmly the task dpo holds the model to where it began
    eval_every: Count | None = None  # steps; the first and the last are evaluated in any case
    activation_checkpointing: bool = False
    clipping_memory: Size | None = None  # per rank, for records that spare a second pass

    def total_steps(self, records: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * records / self.batch_size)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of steps and epochs")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError("momentum needs optimizer: sgd")
        if self.max_physical_tokens and not self.sort_by_length:
            raise ValueError("max_physical_tokens sorts the draws; drop sort_by_length: false")
        return self


class PrivacyConfig(_Section):
    target_epsilon: Positive | None = None
    noise_multiplier: NonNegative | None = None
    delta: Fraction
    max_grad_norm: Positive
    clipping: Literal["flat", "per_block", "per_layer", "automatic", "adaptive"] = "flat"
    accountant: Literal["prv", "rdp", "gdp"] = "prv"
    max_epsilon: Positive | None = None  # a hard budget: training ends before it is passed
    bands: Count = 1  # steps whose noise is correlated
    account: Text | None = None  # a file in which several runs add up their ε
    runs: Count | None = None  # that share target_epsilon in that account
    canaries: Annotated[int, Field(ge=2, le=100_000)] | None = None  # secrets, to test memorisation

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if (self.target_epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("set exactly one of target_epsilon and noise_multiplier")
        if self.runs and not (self.account and self.target_epsilon):
            raise ValueError("runs needs account and target_epsilon")
        return self


class CheckpointConfig(_Section):
    every: Count | None = None  # steps; a job that is told to stop saves in any case


class ParallelConfig(_Section):
    strategy: Literal["fsdp", "ddp", "hsdp"] = "fsdp"
    shards: Count | None = None  # of each replica under hsdp; the default is one node's ranks
    cpu_offload: bool = False

    def shard_count(self, ranks: int, per_node: int) -> int:
        shards = {"fsdp": ranks, "ddp": 1, "hsdp": self.shards or per_node}[self.strategy]
        if ranks % shards:
            raise JobError(f"parallel.shards, {shards}, must divide the {ranks} ranks")
        return shards

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.shards is not None and self.strategy != "hsdp":
            raise ValueError("shards needs strategy: hsdp")
        if self.cpu_offload and self.strategy == "ddp":
            raise ValueError("cpu_offload needs strategy: fsdp or hsdp")
        return self


def _precision_field(kind: Any, default: Any) -> tuple[Any, Any]:
    """Return a field that reads a config's text as `kind`. None means the library's default."""
    if kind is bool:
        return kind, default
    if kind in (str, str | None):
        return Text | None, None
    if str in get_args(kind):  # text that is a number is read as one
        return Annotated[kind, Field(union_mode="left_to_right")], None
    return kind | None, None


_PRECISION_FIELDS: dict[str, Any] = {key: _precision_field(*entry) for key, entry in KEYS.items()}
_PrecisionKeys: Any = create_model("_PrecisionKeys", __base__=_Section, **_PRECISION_FIELDS)


class PrecisionConfig(_PrecisionKeys):
    """The keys of the library's precision setting, which checks them. The default dtype is bf16."""

    high_precision_layers: Names = ["norms"]  # name patterns, "norms" or "none"  # noqa: RUF012

    def setting(self) -> dict[str, Any]:
        return self.model_dump() | {
            "dtype": self.dtype or self.fp16_type or "bf16",
            "high_precision_layers": [
                entry for entry in self.high_precision_layers if entry != "none"
            ],
        }

    def checked(self) -> Precision:
        with warnings.catch_warnings(action="ignore"):  # the model's wrapper gives them
            return Precision.read(self.setting())

    @model_validator(mode="after")
    def _check_setting(self) -> Self:
        if self.checked().dtype == "float16" and not self.checked().mixed:
            raise ValueError("the job cannot train fp16 weights; use fp16, or bf16-true")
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
    start_from: Text | None = None  # a finished run, whose model and ε this one goes on with
    report_to: Annotated[list[Literal["mlflow", "wandb"]], BeforeValidator(_listed)] | None = None
    report_unnoised: bool = False  # whether those get the losses too
    task: Literal[
        "causal_lm",
        "seq2seq",
        "dpo",
        "text_classification",
        "token_classification",
        "image_classification",
    ] = "causal_lm"
    model: ModelConfig
    lora: LoraConfig = LoraConfig()
    data: DataConfig
    train: TrainConfig
    privacy: PrivacyConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    precision: PrecisionConfig = PrecisionConfig()

    @property
    def earlier_model(self) -> Path | None:
        """The folder of the model to start from. `start_from` names that, or its run."""
        if self.start_from is None:
            return None
        folder = Path(self.start_from).expanduser()
        return folder / "model" if (folder / "model").is_dir() else folder

    @property
    def rows_per_record(self) -> int:
        """In a batch for training."""
        return 2 if self.task == "dpo" else self.train.views

    @property
    def classifies(self) -> bool:
        return self.task.endswith("classification")

    @property
    def columns(self) -> dict[str, str]:
        """The names of the columns that the job reads, by field. A template's are in braces."""
        data = self.data
        asks = data.prompt_column or data.prompt_template
        if self.task == "token_classification":
            fields = ["tokens", "tags"]
        elif self.classifies:
            fields = [self.task.partition("_")[0], "label"]
        elif self.task == "dpo":  # with no key for it, a prompt is read if there is one
            fields = ["prompt", "chosen", "rejected"] if asks else ["chosen", "rejected"]
        elif self.task == "seq2seq" or asks or data.completion_column:
            fields = ["prompt", "completion"]
        elif data.messages_column:
            fields = ["messages"]
        else:
            fields = ["text", "label"] if data.label_names else ["text"]
        if data.user_column:
            fields.append("user")
        columns = {key: getattr(data, f"{key}_column") or key for key in fields}
        if data.prompt_template and columns.pop("prompt", None):
            parts = templates.columns_in(data.prompt_template)
            return {f"{{{name}}}": name for name in parts} | columns
        return columns

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        data, name = self.data, self.model.name
        tasks = _TASKS_OF_BUILT_IN.get(name)
        if tasks and (self.task not in tasks or self.lora.rank or self.model.tokenizer):
            raise ValueError(
                f"model.name {name} is for task {' or '.join(tasks)}, with no lora or tokenizer"
            )
        augments = self.train.views > 1 or self.train.flip or self.train.shift
        if augments and self.task != "image_classification":
            raise ValueError("train.views, train.flip and train.shift are for images; drop them")
        if self.privacy.canaries and self.task != "causal_lm":
            raise ValueError("privacy.canaries are texts, for the task causal_lm; drop them")
        if data.prompt_template and not any(field.startswith("{") for field in self.columns):
            raise ValueError(f"task {self.task} has no prompt; drop data.prompt_template")
        if self.model.quantization and not (self.model.pretrained and self.lora.rank):
            raise ValueError("model.quantization needs a Hugging Face model, and lora.rank")
        reads_labels = "label" in self.columns or "tags" in self.columns
        if reads_labels != bool(data.label_names):
            raise ValueError(
                "set data.labels or data.classes for classification, or for causal_lm on texts "
                "with a label, and for nothing else. They reach the model, so they must be "
                "declared, and not read off the private data"
            )
        for key in data.model_fields_set:
            field = key.removesuffix("_column")
            if (
                field != key
                and field not in self.columns
                and getattr(data, key) not in (None, field)
            ):
                raise ValueError(
                    f"data.{key} is of no use beside {', '.join(self.columns)}; drop it"
                )
        if self.train.max_physical_tokens and self.task == "image_classification":
            raise ValueError("train.max_physical_tokens is for text; drop it")
        most = self.train.max_physical_batch_size
        if most != "auto" and (data.max_records_per_user or 1) > most:
            raise ValueError(
                "train.max_physical_batch_size must be at least data.max_records_per_user"
            )
        return self


class GenerateSettings(_Section):
    run: Path
    output: Path | None = None
    count: Count | None = None
    labels: Text | None = None
    prompts: Path | None = None
    temperature: NonNegative = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 64
    nproc: Count | None = None
    seed: Seed | None = None


class AuditSettings(_Section):
    nproc: Count | None = None
    strategy: Literal["fsdp", "ddp", "hsdp"] = "fsdp"
    precision: Text = "fp32"
    noise_multiplier: Positive = 1.5
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    steps: Count = 4
    bands: Count = 1
    canaries: Annotated[int, Field(ge=2)] = 200_000
    delta: Fraction = 1e-3
    confidence: Fraction = 0.95
    seed: Seed | None = None

    @model_validator(mode="before")
    @classmethod
    def _fit_bands(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A few cycles in which each group is drawn whole show the most."""
        if not (bands := str(given.get("bands", ""))).isdecimal() or int(bands) < 2:
            return given
        return {
            "sample_rate": 1 / int(bands),
            "steps": 4 * int(bands),
            "noise_multiplier": 3,
        } | given

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        with warnings.catch_warnings(action="ignore"):
            Precision.read(self.precision)
        return self
