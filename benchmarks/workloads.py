"""The models and batches that the benchmarks run."""

from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

SIZES = {
    "tiny": {"layers": 4, "width": 256, "mlp": 688, "heads": 4, "vocabulary": 2048},
    "small": {"layers": 4, "width": 512, "mlp": 1376, "heads": 8, "vocabulary": 8192},
    "1b": {"layers": 16, "width": 2048, "mlp": 8192, "heads": 32, "vocabulary": 32000},
}
VARIANTS = {
    "lora": "LoRA",
    "mixtral": "Mixtral",
    "checkpointed": "checkpointed",
    "per_layer": "per-layer clipping",
}


@dataclass(frozen=True)
class Workload:
    examples: int  # per rank
    length: int
    variants: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """Read `8x128`, or that behind any `VARIANTS`, such as `checkpointed-lora-8x128`."""
        *variants, sizes = text.split("-")
        if unknown := set(variants) - VARIANTS.keys():
            raise ValueError(f"{min(unknown)} is not one of {', '.join(VARIANTS)}")
        examples, length = sizes.split("x")
        return cls(int(examples), int(length), tuple(variants))

    def __str__(self) -> str:
        words = [VARIANTS[variant] for variant in self.variants] or ["Llama"]
        return f"{', '.join(words)}, {self.examples} × {self.length}"

    @property
    def clipping(self) -> str:
        return "per_layer" if "per_layer" in self.variants else "flat"

    def model(self, size: str, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        shape = SIZES[size]
        sizes = {
            "vocab_size": shape["vocabulary"],
            "hidden_size": shape["width"],
            "intermediate_size": shape["mlp"],
            "num_hidden_layers": shape["layers"],
            "num_attention_heads": shape["heads"],
            "num_key_value_heads": shape["heads"],
            "max_position_embeddings": self.length,
            "use_cache": False,
        }
        with device:
            if "mixtral" in self.variants:  # eight experts of half the width, two for each token
                sizes["intermediate_size"] //= 2
                model = MixtralForCausalLM(MixtralConfig(**sizes))
            else:
                model = LlamaForCausalLM(LlamaConfig(**sizes))
        if "checkpointed" in self.variants:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if "lora" not in self.variants:
            return model
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        return get_peft_model(model, LoraConfig(r=16, target_modules=targets))

    def tokens(self, size: str, examples: int) -> torch.Tensor:
        return torch.randint(SIZES[size]["vocabulary"], (examples, self.length + 1))
