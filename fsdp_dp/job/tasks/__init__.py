"""What a job can learn. A task turns records into a model's inputs and targets."""

from collections.abc import Callable
from typing import Any

from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks.images import ImageClassification
from fsdp_dp.job.tasks.pairs import Preferences
from fsdp_dp.job.tasks.task import Task
from fsdp_dp.job.tasks.texts import (
    CausalModelling,
    SequenceToSequence,
    TextClassification,
    TokenClassification,
)

_TASKS: dict[str, Callable[[Config, Any], Task]] = {
    "causal_lm": CausalModelling,
    "seq2seq": SequenceToSequence,
    "dpo": Preferences,
    "token_classification": TokenClassification,
    "text_classification": TextClassification,
    "image_classification": ImageClassification,
}


def load_task(config: Config, settings: Any) -> Task:
    """`settings` are transformers' for the model, if it has any."""
    return _TASKS[config.task](config, settings)
