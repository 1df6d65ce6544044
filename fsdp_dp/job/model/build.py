"""Builds the model that a config names: a built-in one, the user's own, or Hugging Face's."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_dp import torch_compat
from fsdp_dp.job import plugins
from fsdp_dp.job.errors import JobError, first_line
from fsdp_dp.job.model import quantization
from fsdp_dp.job.model.builtin import ByteTransformer, tanh_cnn
from fsdp_dp.job.model.earlier import EarlierModel
from fsdp_dp.job.schema import BYTE_TRANSFORMER, TANH_CNN, Config
from fsdp_dp.parallel.blocks import find_blocks

# By task: transformers' class, and peft's name for it.
KINDS = {
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "dpo": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "token_classification": ("AutoModelForTokenClassification", "TOKEN_CLS"),
    "text_classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "image_classification": ("AutoModelForImageClassification", None),
}


class Model:
    """With `weights=False`, a pretrained model has only its shapes."""

    def __init__(self, config: Config, weights: bool = True) -> None:
        self._config, name = config, config.model.name
        self.description: dict[str, Any] = {"name": name}  # of a model that is not Hugging Face's
        self.new_layers: list[str] = []  # that a pretrained model's files do not hold
        self.quantized_by: dict[str, Any] = {}  # the arguments of its `BitsAndBytesConfig`
        earlier = config.earlier_model and EarlierModel(config.earlier_model, config)
        self.module: nn.Module
        if name == BYTE_TRANSFORMER:
            shape = config.model.model_dump(include={"width", "layers", "heads"})
            shape["max_length"] = config.data.max_length
            self.module, self.description = ByteTransformer(**shape), self.description | shape
        elif name == TANH_CNN:
            self.description["classes"] = len(config.data.label_names)
            self.module = tanh_cnn(self.description["classes"])
        elif config.model.pretrained:
            self.module = self._load(earlier.base if earlier else name, weights)
        elif not isinstance(own := plugins.call(name, "model.name"), nn.Module):
            raise JobError(f"{name} must return a torch.nn.Module, got {type(own).__name__}")
        else:
            self.module = own
        self._base: Any = cast(Any, self.module)
        # transformers' own description of the model, if it is one of theirs.
        self.settings: Any = self._base.config if hasattr(self._base, "save_pretrained") else None
        if self.settings is not None:
            self._base.config.architectures = [type(self.module).__name__]
        if config.task == "dpo":  # dropout would set the model apart from its reference
            for layer in self.module.modules():
                if isinstance(layer, nn.Dropout):
                    layer.p = 0
        if config.lora.rank:
            self.module = self._with_adapters()
        if earlier and weights:
            earlier.load_into(self.module)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.module.eval()
        with torch.no_grad():
            yield
        self.train()

    def train(self) -> None:
        """Switch to training, except for batch norms, which keep their statistics."""
        self.module.train()
        if self._config.model.pretrained:
            for layer in filter(torch_compat.is_batch_norm, self.module.modules()):
                layer.eval()

    def arguments(self, inputs: dict[str, Tensor], device: torch.device) -> tuple[Any, Any]:
        """Return the module's arguments, by position and by name."""
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
        if self.settings is None:
            return tuple(inputs.values()), {}
        if self._config.task in ("causal_lm", "dpo"):  # padding on the right needs no mask
            mask = torch.ones_like(inputs["input_ids"])
            return (), {**inputs, "attention_mask": mask, "use_cache": False}
        return (), {**inputs, "use_cache": False} if "decoder_input_ids" in inputs else inputs

    def logits(self, inputs: dict[str, Tensor], device: torch.device) -> Tensor:
        args, kwargs = self.arguments(inputs, device)
        output = self.module(*args, **kwargs)
        return getattr(output, "logits", output)

    def checkpoint_blocks(self) -> None:
        """Have the backward recompute each block's activations."""
        if getattr(self._base, "supports_gradient_checkpointing", False):
            name = (
                "activation"
                if hasattr(self._base, "activation_checkpointing_enable")
                else "gradient"
            )
            getattr(self._base, f"{name}_checkpointing_enable")({"use_reentrant": False})
        elif not (found := list(find_blocks(self.module))):
            raise JobError(
                f"{self._config.model.name} has no list of blocks to recompute; "
                "drop train.activation_checkpointing"
            )
        else:
            for block in found:
                vars(block)["forward"] = functools.partial(
                    checkpoint, block.forward, use_reentrant=False
                )

    def _load(self, name: str, weights: bool) -> nn.Module:
        config, options = self._config, {}
        more: dict[str, Any] = {}
        labels = config.data.label_names if config.classifies else []
        if labels:
            ids = {label: index for index, label in enumerate(labels)}
            options = {"id2label": dict(enumerate(labels)), "label2id": ids}
        with loading("model.name", name) as transformers:
            kind = getattr(transformers, KINDS[config.task][0])
            settings = transformers.AutoConfig.from_pretrained(name, **options)
            if not weights or config.model.quantization:
                with torch.device("meta"):
                    shapes = kind.from_config(copy.deepcopy(settings), dtype=torch.float32)
                if not weights:
                    return shapes
                quantization.require_library()
                self.quantized_by = quantization.options(config, shapes)
                more["quantization_config"] = transformers.BitsAndBytesConfig(**self.quantized_by)
                more["device_map"] = (
                    torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
                )
            # In their files' own dtype, the weights are only mapped into memory, and not yet read.
            module, found = kind.from_pretrained(
                name,
                config=settings,
                dtype="auto",
                ignore_mismatched_sizes=bool(labels),
                output_loading_info=True,
                **more,
            )
        new = [*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])]
        self.new_layers = sorted({key.rpartition(".")[0] for key in new})
        return module

    def _with_adapters(self) -> nn.Module:
        peft, lora = plugins.optional("peft", "lora.rank"), self._config.lora
        if self.settings is None:
            raise JobError(
                "lora.rank needs a Hugging Face model; add adapters to your own yourself"
            )
        assert lora.rank is not None
        targets = None if lora.targets == ["all-linear"] else lora.targets
        for target in targets or ():
            if not any(
                f".{name}".endswith(f".{target}") for name, _ in self.module.named_modules()
            ):
                raise JobError(f"lora.targets: the model has no layer named {target}")
        heads = ["classifier"] if self._config.task == "image_classification" else []
        adapters = peft.LoraConfig(
            task_type=KINDS[self._config.task][1],
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            target_modules=targets or "all-linear",
            modules_to_save=sorted({*self.new_layers, *heads}) or None,
        )
        try:
            with warnings.catch_warnings():  # peft mends this one itself
                warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
                return peft.get_peft_model(self.module, adapters)
        except ValueError as error:
            raise JobError(f"lora.targets: {first_line(error)}") from None


@contextlib.contextmanager
def loading(key: str, name: str) -> Iterator[Any]:
    """Give transformers, and turn its failure to load `name` into one sentence."""
    transformers = plugins.optional("transformers", f"{key} = {name}")
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    try:
        yield transformers
    except (OSError, ValueError, ImportError) as error:
        raise JobError(f"cannot load {key} = {name} for this task: {first_line(error)}") from None
