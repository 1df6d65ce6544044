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
    front = []
    if on_hub:
        front.append(f"base_model: {json.dumps(name)}")
    if private:
        front.append("tags: [differential-privacy]")
    if hugging_face:
        front.append(f"library_name: {'peft' if config.lora.rank else 'transformers'}")
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# {name if on_hub else 'A model'}, trained for {config.task}",
        as_markdown(record, _a_record(config)),
    ]
    if test:
        parts += ["### Test of memorisation", test]
    if hugging_face:
        parts += ["## Loading", _loading(config, model)]
    return "\n\n".join(parts) + "\n"


def _a_record(config: Config) -> str:
    fields = config.columns.keys()
    what = next(words for field, words in _RECORDS.items() if field in fields)
    if "label" in fields:
        what += " with its label"
    if "image" not in fields:
        what += f", cut to {config.data.max_length} tokens"
    if config.privacy.canaries:
        what += f" ({config.privacy.canaries} of the units are places for canaries)"
    return f"one row of the data: {what}"


def _loading(config: Config, model: Model) -> str:
    kind = KINDS[config.task][0]
    lines = [f"from transformers import {kind}", "", f"model = {kind}.from_pretrained(folder)"]
    if config.lora.rank:
        options = ""
        if config.classifies:
            labels = dict(enumerate(config.data.label_names))
            options += f", id2label={labels}, ignore_mismatched_sizes=True"
        if config.task == "text_classification":
            options += f", pad_token_id={model.settings.pad_token_id}"
        if model.quantized_by:  # the adapters were trained on top of its rounding errors
            options += f", quantization_config=BitsAndBytesConfig(**{model.quantized_by})"
            lines[0] += ", BitsAndBytesConfig"
        lines = [
            "from peft import PeftConfig, PeftModel",
            *lines[:2],
            "base = PeftConfig.from_pretrained(folder).base_model_name_or_path",
            f"model = PeftModel.from_pretrained({kind}.from_pretrained(base{options}), folder)",
        ]
    return "\n".join(["With `folder` set to this one:", "", "```python", *lines, "```"])
