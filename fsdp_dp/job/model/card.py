"""The model card, which states the guarantee. It holds nothing of the data but their length."""

import json
import math
import os
from typing import Any

from fsdp_dp.job.figures import rounded_up
from fsdp_dp.job.model.build import KINDS
from fsdp_dp.job.schema import Config


def model_card(config: Config, record: dict[str, Any], settings: Any) -> str:
    """`settings` are transformers' for the model, if it has any."""
    hugging_face = settings is not None
    name, private = config.model.name, math.isfinite(record["epsilon"])
    on_hub = config.model.pretrained and not os.path.exists(name)
    front = [f"base_model: {json.dumps(name)}"] * on_hub + [
        "tags: [differential-privacy]"
    ] * private
    front += [f"library_name: {'peft' if config.lora.rank else 'transformers'}"] * hugging_face
    unit = "all the records of one person" if record["unit"] == "user" else "one record"
    sign = "≈" if record["epsilon_is_approximate"] else "="
    statement = "This model was trained with no noise. **It has no privacy guarantee.**"
    if private:
        statement = (
            f"This model was trained with DP-SGD. It is (ε, δ)-differentially private with "
            f"**ε {sign} {rounded_up(record['epsilon']):g}, δ = {record['delta']:g}**: "
            f"adding or removing {unit} in its training data changes the chance of any outcome by "
            "at most a factor exp(ε), plus δ. The size of the training data is taken to be public. "
            "The guarantee does not cover what a pretrained model had learnt before, or other runs "
            "on the same data."
        )
    keys = "unit", "sampler", "sample_rate", "steps", "noise_multiplier", "max_grad_norm"
    rows = [f"| {key} | {record[key]} |" for key in (*keys, "accountant", "randomness")]
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# {name if on_hub else 'A model'}, trained for {config.task}",
        "## Privacy",
        statement,
        *record["notes"],
        "\n".join(["| Setting | Value |", "|---|---|", *rows]),
        "`privacy.json` holds these, and `fsdp-dp epsilon privacy.json` recomputes ε from it.",
    ]
    return "\n\n".join(parts + ["## Loading", _loading(config, settings)] * hugging_face) + "\n"


def _loading(config: Config, settings: Any) -> str:
    kind = KINDS[config.task][0]
    lines = [f"from transformers import {kind}", "", f"model = {kind}.from_pretrained(folder)"]
    if config.lora.rank:
        labels, base = config.data.label_names, "PeftConfig.from_pretrained(folder)"
        options = f", id2label={dict(enumerate(labels))}, ignore_mismatched_sizes=True"
        options = options if labels else ""
        if config.task == "text_classification":
            options += f", pad_token_id={settings.pad_token_id}"
        lines = [
            "from peft import PeftConfig, PeftModel",
            *lines[:2],
            f"base = {base}.base_model_name_or_path",
            f"model = PeftModel.from_pretrained({kind}.from_pretrained(base{options}), folder)",
        ]
    return "\n".join(["With `folder` set to this one:", "", "```python", *lines, "```"])
