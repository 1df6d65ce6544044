"""The model card, which states the guarantee. It holds nothing of the data but their length."""

import json
import math
import os
from typing import Any

from fsdp_dp.job.model.build import KINDS, Model
from fsdp_dp.job.schema import Config
from fsdp_dp.privacy.accounting.statement import as_markdown

_RECORDS = {
    "messages": "a whole chat",
    "chosen": "a prompt with its chosen and its rejected answer",
    "completion": "a prompt with its completion",
    "tokens": "a text with its words' tags",
    "image": "an image",
    "text": "a text",
}


def model_card(config: Config, record: dict[str, Any], model: Model, test: str | None) -> str:
    """`test` is the result of the test of memorisation, if the run had one."""
    hugging_face = model.settings is not None
    name, private = config.model.name, math.isfinite(record["epsilon"])
    on_hub = config.model.pretrained and not os.path.exists(name)
    front = [f"base_model: {json.dumps(name)}"] * on_hub + [
        "tags: [differential-privacy]"
    ] * private
    front += [f"library_name: {'peft' if config.lora.rank else 'transformers'}"] * hugging_face
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# {name if on_hub else 'A model'}, trained for {config.task}",
        as_markdown(record, _a_record(config)),
        *["### Test of memorisation", str(test)] * bool(test),
    ]
    return "\n\n".join(parts + ["## Loading", _loading(config, model)] * hugging_face) + "\n"


def _a_record(config: Config) -> str:
    fields = config.columns.keys()
    what = next(words for field, words in _RECORDS.items() if field in fields)
    what += " with its label" * ("label" in fields)
    cut = "" if "image" in fields else f", cut to {config.data.max_length} tokens"
    places = (
        f" ({count} of the units are places for canaries)"
        if (count := config.privacy.canaries)
        else ""
    )
    return f"one row of the data: {what}{cut}{places}"


def _loading(config: Config, model: Model) -> str:
    kind = KINDS[config.task][0]
    lines = [f"from transformers import {kind}", "", f"model = {kind}.from_pretrained(folder)"]
    if config.lora.rank:
        labels, base = (
            config.data.label_names * config.classifies,
            "PeftConfig.from_pretrained(folder)",
        )
        options = f", id2label={dict(enumerate(labels))}, ignore_mismatched_sizes=True"
        options = options if labels else ""
        if config.task == "text_classification":
            options += f", pad_token_id={model.settings.pad_token_id}"
        if model.quantized_by:  # the adapters were trained on top of its rounding errors
            options += f", quantization_config=BitsAndBytesConfig(**{model.quantized_by})"
            lines[0] += ", BitsAndBytesConfig"
        lines = [
            "from peft import PeftConfig, PeftModel",
            *lines[:2],
            f"base = {base}.base_model_name_or_path",
            f"model = PeftModel.from_pretrained({kind}.from_pretrained(base{options}), folder)",
        ]
    return "\n".join(["With `folder` set to this one:", "", "```python", *lines, "```"])
