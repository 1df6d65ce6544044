"""`data.prompt_template`: a prompt that is put together from several columns."""

import re
from collections.abc import Mapping

_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")


def columns_in(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PART.findall(template))))


def filled(template: str, values: Mapping[str, str]) -> str:
    """Return the prompt, without the paragraphs whose columns are all empty.

    A shell passes a line break as a backslash and an n, so those stand for one.
    """
    kept = []
    for paragraph in template.replace("\\n", "\n").split("\n\n"):
        names = columns_in(paragraph)
        if not names or any(values[name].strip() for name in names):
            kept.append(
                _PART.sub(lambda part: values[part[1]] if part[1] else part[0][0], paragraph)
            )
    return "\n\n".join(kept)
