"""The usual layouts of fine-tuning files, for a job that names no columns of its own."""

from collections.abc import Iterable, Iterator

from fsdp_dp.job.data.reading import plain
from fsdp_dp.job.schema import Config

Keys = dict[str, str]  # of the section `data`

_CHATS = [{"messages_column": name} for name in ("messages", "conversations", "conversation")]
_PROMPTS = [
    {"prompt_template": "{instruction}\n\n{input}\n\n", "completion_column": "output"},  # Alpaca
    {"prompt_template": "{instruction}\n\n{context}\n\n", "completion_column": "response"},  # Dolly
    {"prompt_column": "prompt", "completion_column": "completion"},
    *(
        {"prompt_template": f"{{{asked}}}\n\n", "completion_column": answer}
        for asked, answer in [
            ("instruction", "output"),
            ("instruction", "response"),
            ("prompt", "response"),
            ("question", "answer"),
            ("input", "output"),
        ]
    ),
]
_BY_TASK: dict[str, list[Keys]] = {
    "causal_lm": [*_CHATS, *_PROMPTS],
    "seq2seq": _PROMPTS,
    "token_classification": [{"tags_column": name} for name in ("ner_tags", "labels")],
}


def recognise(config: Config, names: Iterable[str]) -> tuple[Config, Keys] | None:
    """Return the config for a file with these columns, and the keys that make the difference."""
    present = set(map(plain, names))
    for other, keys in _candidates(config):
        if present.issuperset(map(plain, other.columns.values())):
            return other, keys
    return None


def _candidates(config: Config) -> Iterator[tuple[Config, Keys]]:
    own = {field: name for field, name in config.columns.items() if field != "user"}
    is_labelled_text = config.task == "causal_lm" and "label" in own
    if is_labelled_text or any(field != name for field, name in own.items()):
        return
    unset = dict.fromkeys(("messages_column", "prompt_column", "completion_column"))
    for keys in _BY_TASK.get(config.task, ()):
        yield config.model_copy(update={"data": config.data.model_copy(update=unset | keys)}), keys
