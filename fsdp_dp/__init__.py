"""Differentially private training of PyTorch models on many GPUs, in mixed precision.

The names in `__all__` are the public surface. Everything in the submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsdp_dp.clipping.rules.custom import register_rule
    from fsdp_dp.engine import PrivacyEngine
    from fsdp_dp.errors import BudgetExhaustedError, CheckpointError, UnsupportedModelError
    from fsdp_dp.parallel.ddp import DPDDP
    from fsdp_dp.parallel.fsdp import FSDP2Wrapper
    from fsdp_dp.scaler import GradScaler
    from fsdp_dp.verification import verify

__all__ = [
    "DPDDP",
    "BudgetExhaustedError",
    "CheckpointError",
    "FSDP2Wrapper",
    "GradScaler",
    "PrivacyEngine",
    "UnsupportedModelError",
    "register_rule",
    "verify",
]

# Loaded on first use, so that the command line can answer without importing torch.
_HOMES = {
    "BudgetExhaustedError": "fsdp_dp.errors",
    "CheckpointError": "fsdp_dp.errors",
    "DPDDP": "fsdp_dp.parallel.ddp",
    "FSDP2Wrapper": "fsdp_dp.parallel.fsdp",
    "GradScaler": "fsdp_dp.scaler",
    "PrivacyEngine": "fsdp_dp.engine",
    "UnsupportedModelError": "fsdp_dp.errors",
    "register_rule": "fsdp_dp.clipping.rules.custom",
    "verify": "fsdp_dp.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
