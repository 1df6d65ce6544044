"""`model.quantization`: the frozen linear layers of a model's blocks, in 4 or 8 bits."""

from typing import Any

from torch import nn

from fsdp_dp.job import plugins
from fsdp_dp.job.schema import Config
from fsdp_dp.parallel.blocks import block_prefixes

BYTES = {"4bit": 0.516, "8bit": 1.0}  # of a weight, with its share of the scales


def options(config: Config, module: nn.Module) -> dict[str, Any]:
    """Return the arguments of `BitsAndBytesConfig`. `module` need only have the model's layers."""
    blocks = block_prefixes(module)
    whole = [name for name, _ in _linear_layers(module) if not name.startswith(blocks)]
    if config.model.quantization == "8bit":
        return {"load_in_8bit": True, "llm_int8_skip_modules": whole}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": config.precision.checked().dtype,
        "llm_int8_skip_modules": whole,
    }


def require_library() -> None:
    plugins.optional("bitsandbytes", "model.quantization", "qlora")


def count_weights(module: nn.Module) -> int:
    """Return how many would be quantized, of a model that has its adapters and is not yet."""
    blocks = block_prefixes(module)
    weights = (layer.weight for name, layer in _linear_layers(module) if name.startswith(blocks))
    return sum(weight.numel() for weight in weights if not weight.requires_grad)


def _linear_layers(module: nn.Module) -> list[tuple[str, Any]]:
    layers = module.named_modules()  # GPT-2's are of a class of transformers' own
    return [(n, m) for n, m in layers if isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D"]
