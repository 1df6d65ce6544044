"""The models and batches that the benchmarks run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fsdp_dp.parallel.blocks import find_blocks

SIZES = {
    "micro": {"layers": 4, "width": 32, "mlp": 64, "heads": 2, "vocabulary": 64},
    "tiny": {"layers": 4, "width": 256, "mlp": 688, "heads": 4, "vocabulary": 2048},
    "small": {"layers": 4, "width": 512, "mlp": 1376, "heads": 8, "vocabulary": 8192},
    "1b": {"layers": 16, "width": 2048, "mlp": 8192, "heads": 32, "vocabulary": 32000},
}
_CLASSES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    title: str
    family: str = "llama"
    examples: int = 8  # per rank
    length: int = 128  # tokens, or an image's side
    lora: bool = False
    adapted: tuple[str, ...] | str = ("q_proj", "k_proj", "v_proj", "o_proj")  # by LoRA
    ragged: bool = False  # whether the batch size and the length change in every step
    checkpointed: bool = False
    compiled: bool = False  # by block, for every contender
    clipping: str = "flat"
    clipping_memory: str | None = None
    layers: int = 4
    width: int = 512
    mlp: int = 1376
    heads: int = 8
    vocabulary: int = 8192

    def changed(self, size: str | None = None, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **(SIZES[size] if size else {}) | changes)

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        with device:
            model = _FAMILIES[self.family](self)
        if self.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.lora:
            targets = self.adapted if isinstance(self.adapted, str) else list(self.adapted)
            model = get_peft_model(model, LoraConfig(r=16, target_modules=targets))
        for block in find_blocks(model) if self.compiled else ():
            block.compile()
        return model

    def data(self, examples: int) -> TensorDataset:
        if self.family in ("conv", "vit"):
            images = torch.randn(examples, 3, self.length, self.length)
            return TensorDataset(images, torch.randint(_CLASSES, (examples,)))
        inputs, targets = torch.randint(self.vocabulary, (2, examples, self.length))
        return TensorDataset(inputs, targets[:, 0] % _CLASSES if self.family == "bert" else targets)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        if self.family == "t5":
            return model(inputs, decoder_input_ids=inputs).logits
        output = model(inputs)
        return getattr(output, "logits", output)


def _encoder_sizes(w: Workload) -> dict[str, Any]:
    return {
        "hidden_size": w.width,
        "intermediate_size": 4 * w.width,
        "num_hidden_layers": w.layers,
        "num_attention_heads": w.heads,
    }


def _decoder_sizes(w: Workload) -> dict[str, Any]:
    return _encoder_sizes(w) | {
        "vocab_size": w.vocabulary,
        "intermediate_size": w.mlp,
        "num_key_value_heads": w.heads,
        "max_position_embeddings": w.length,
        "use_cache": False,
    }


def _llama(w: Workload) -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_decoder_sizes(w)))


def _mixtral(w: Workload) -> nn.Module:
    """Return eight experts of half the Llama's MLP width, two for each token."""
    config = transformers.MixtralConfig(**_decoder_sizes(w) | {"intermediate_size": w.mlp // 2})
    return transformers.MixtralForCausalLM(config)


def _gpt2(w: Workload) -> nn.Module:
    sizes = {"n_embd": w.width, "n_layer": w.layers, "n_head": w.heads}
    config = transformers.GPT2Config(vocab_size=w.vocabulary, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


def _bert(w: Workload) -> nn.Module:
    sizes = _encoder_sizes(w) | {"vocab_size": w.vocabulary, "num_labels": _CLASSES}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


def _vit(w: Workload) -> nn.Module:
    config = transformers.ViTConfig(image_size=w.length, num_labels=_CLASSES, **_encoder_sizes(w))
    return transformers.ViTForImageClassification(config)


def _t5(w: Workload) -> nn.Module:
    sizes = {"d_model": w.width, "d_ff": 4 * w.width, "d_kv": w.width // w.heads}
    config = transformers.T5Config(
        vocab_size=w.vocabulary,
        num_layers=w.layers // 2,  # in the encoder, and in the decoder
        num_heads=w.heads,
        use_cache=False,
        **sizes,
    )
    return transformers.T5ForConditionalGeneration(config)


def _conv(w: Workload) -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(d, p, 3, padding=1), nn.GroupNorm(8, p), nn.ReLU(), nn.MaxPool2d(2))
        for d, p in ((3, 32), (32, 64), (64, 128), (128, 256))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256 * (w.length // 16) ** 2, _CLASSES))


_FAMILIES: dict[str, Callable[[Workload], Any]] = {
    "llama": _llama,
    "mixtral": _mixtral,
    "gpt2": _gpt2,
    "bert": _bert,
    "vit": _vit,
    "t5": _t5,
    "conv": _conv,
}

WORKLOADS = {
    "llama": Workload(title="Llama, 8 × 128"),
    "long": Workload(title="Llama, 2 × 1024", examples=2, length=1024),
    "lora": Workload(title="LoRA", lora=True),
    "conv": Workload(title="Conv net", family="conv", examples=128, length=32),
    "gpt2": Workload(title="GPT-2", family="gpt2"),
    "bert": Workload(title="BERT", family="bert"),
    "vit": Workload(title="ViT", family="vit", length=224),
    "t5": Workload(title="T5", family="t5"),
    "mixtral": Workload(title="Mixtral", family="mixtral"),
    "compiled": Workload(title="Compiled Llama", compiled=True),
    "checkpointed": Workload(title="Checkpointed Llama", checkpointed=True),
    "two-passes": Workload(
        title="Checkpointed, budget of 0", checkpointed=True, clipping_memory="0"
    ),
    "one-pass": Workload(title="Checkpointed, one pass", checkpointed=True, clipping_memory="inf"),
    "per-block": Workload(title="Checkpointed, per-block", checkpointed=True, clipping="per_block"),
    "per-layer": Workload(title="Checkpointed, per-layer", checkpointed=True, clipping="per_layer"),
}

_DEEP = Workload(title="Llama", examples=2, length=4).changed("micro", layers=16)

# So small that the host sets the pace, as it does for a large model on a GPU.
HOST_BOUND = {
    "llama": _DEEP,
    "lora": _DEEP.changed(title="LoRA", lora=True, adapted="all-linear"),
    "gpt2": _DEEP.changed(title="GPT-2", family="gpt2"),
    "bert": _DEEP.changed(title="BERT", family="bert"),
    "t5": _DEEP.changed(title="T5", family="t5"),
    "compiled": _DEEP.changed(title="Compiled Llama", compiled=True),
    "ragged": _DEEP.changed(title="Llama, changing shapes", examples=4, length=9, ragged=True),
}
