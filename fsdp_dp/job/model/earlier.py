"""`start_from`: the weights or the adapters of a finished run."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fsdp_dp.job import plugins
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config


class EarlierModel:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config
        self._adapters = self._settings("adapter_config.json")
        if not (folder / "privacy.json").is_file():
            raise JobError(f"{config.start_from} holds no finished run; name a run's output_dir")
        if self._adapters and not config.lora.rank:
            raise self._another("has adapters")
        # Only a model that is not from transformers has a name in its config.json.
        if config.model.pretrained == ("name" in self._settings("config.json")):
            raise self._another("has another kind of model")

    @property
    def base(self) -> str:
        """What transformers loads: the run's own weights, or those under its adapters."""
        return self._adapters.get("base_model_name_or_path") or str(self._folder.resolve())

    def load_into(self, module: nn.Module) -> None:
        """Load what `base` does not hold."""
        if self._adapters:
            peft, lora = plugins.optional("peft", "lora.rank"), self._config.lora
            if self._adapters["lora_alpha"] != (lora.alpha or 2 * (lora.rank or 0)):
                raise self._another("has another lora.alpha or lora.rank")
            own = peft.get_peft_model_state_dict(module, save_embedding_layers=False)
            peft.set_peft_model_state_dict(module, self._tensors_like(own))
        elif not self._config.model.pretrained:
            own = {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}
            module.load_state_dict(self._tensors_like(own), strict=False)

    def _tensors_like(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            files = map(load_file, sorted(self._folder.glob("*.safetensors")))
            saved = {name: tensor for file in files for name, tensor in file.items()}
        except (OSError, SafetensorError):
            raise JobError(f"the weights in {self._folder} are damaged; restore them") from None
        for name in sorted(own.keys() | saved.keys()):
            if name not in own or name not in saved or own[name].shape != saved[name].shape:
                raise self._another(f"differs from this model in {name}")
        return saved

    def _settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError):
            raise JobError(f"{self._folder / name} is damaged; restore it") from None

    def _another(self, how: str) -> JobError:
        return JobError(
            f"the run in {self._config.start_from} {how}; keep its model and lora keys and "
            "data.max_length, as its config.yaml has them"
        )
