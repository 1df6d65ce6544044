"""The models and batches that the benchmarks run."""

from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "small": {"layers": 4, "width": 512, "mlp": 1376, "heads": 8, "vocabulary": 8192},
    "1b": {"layers": 16, "width": 2048, "mlp": 8192, "heads": 32, "vocabulary": 32000},
}


@dataclass(frozen=True)
class Workload:
    examples: int  # per rank
    length: int
    lora: bool = False

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """Read `8x128` or `lora-8x128`."""
        examples, length = text.removeprefix("lora-").split("x")
        return cls(int(examples), int(length), text.startswith("lora-"))

    def __str__(self) -> str:
        return f"{'LoRA' if self.lora else 'Llama'}, {self.examples} × {self.length}"

    def model(self, size: str, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        shape = SIZES[size]
        config = LlamaConfig(
            vocab_size=shape["vocabulary"],
            hidden_size=shape["width"],
            intermediate_size=shape["mlp"],
            num_hidden_layers=shape["layers"],
            num_attention_heads=shape["heads"],
            max_position_embeddings=self.length,
            use_cache=False,
        )
        with device:
            model = LlamaForCausalLM(config)
        if not self.lora:
            return model
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        return get_peft_model(model, LoraConfig(r=16, target_modules=targets))

    def tokens(self, size: str, examples: int) -> torch.Tensor:
        return torch.randint(SIZES[size]["vocabulary"], (examples, self.length + 1))
