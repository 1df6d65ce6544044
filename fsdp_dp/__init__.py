"""Differentially private training of PyTorch models on many GPUs, in mixed precision.

The names in `__all__`, here and in the modules of `integrations`, are the public surface, with
Opacus' schedulers. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fsdp_dp import missing

if TYPE_CHECKING:
    from opacus.schedulers import (  # noqa: F401
        ExponentialGradClip,
        ExponentialNoise,
        LambdaGradClip,
        LambdaNoise,
        StepGradClip,
        StepNoise,
    )

    from fsdp_dp.averaging import WeightAverage
    from fsdp_dp.clipping.rules.custom import register_rule
    from fsdp_dp.compat.batches import BatchMemoryManager
    from fsdp_dp.compat.validator import ModuleValidator
    from fsdp_dp.engine import PrivacyEngine
    from fsdp_dp.errors import BudgetExhaustedError, CheckpointError, UnsupportedModelError
    from fsdp_dp.losses import ChunkedLoss, classification_loss, language_model_loss
    from fsdp_dp.parallel.ddp import DPDDP
    from fsdp_dp.parallel.fsdp import FSDP2Wrapper
    from fsdp_dp.scaler import GradScaler
    from fsdp_dp.verification import verify

# Opacus' schedulers are left out, as `import *` would then load Opacus, which sets up logging.
__all__ = [
    "DPDDP",
    "BatchMemoryManager",
    "BudgetExhaustedError",
    "CheckpointError",
    "ChunkedLoss",
    "FSDP2Wrapper",
    "GradScaler",
    "ModuleValidator",
    "PrivacyEngine",
    "UnsupportedModelError",
    "WeightAverage",
    "classification_loss",
    "language_model_loss",
    "register_rule",
    "verify",
]

# Loaded on first use, so that the command line can answer without importing torch.
_DEFINED_IN = {
    "BatchMemoryManager": "fsdp_dp.compat.batches",
    "BudgetExhaustedError": "fsdp_dp.errors",
    "CheckpointError": "fsdp_dp.errors",
    "ChunkedLoss": "fsdp_dp.losses",
    "DPDDP": "fsdp_dp.parallel.ddp",
    "FSDP2Wrapper": "fsdp_dp.parallel.fsdp",
    "GradScaler": "fsdp_dp.scaler",
    "ModuleValidator": "fsdp_dp.compat.validator",
    "PrivacyEngine": "fsdp_dp.engine",
    "UnsupportedModelError": "fsdp_dp.errors",
    "classification_loss": "fsdp_dp.losses",
    "language_model_loss": "fsdp_dp.losses",
    "register_rule": "fsdp_dp.clipping.rules.custom",
    "WeightAverage": "fsdp_dp.averaging",
    "verify": "fsdp_dp.verification",
    "ExponentialGradClip": "opacus.schedulers",
    "ExponentialNoise": "opacus.schedulers",
    "LambdaGradClip": "opacus.schedulers",
    "LambdaNoise": "opacus.schedulers",
    "StepGradClip": "opacus.schedulers",
    "StepNoise": "opacus.schedulers",
}


def __getattr__(name: str) -> Any:
    if name in missing.INSTEAD:  # `from … import` would drop an AttributeError's text
        raise ImportError(missing.lacks("fsdp_dp", name))
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINED_IN[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFINED_IN})
