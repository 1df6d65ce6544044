"""Gives chats one form, from those of OpenAI, Hugging Face and ShareGPT.

A message has a role and its text, and may have tool calls or the id of the one that it answers.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from fsdp_dp.job.data.reading import Reading
from fsdp_dp.job.data.values import as_text, decoded, is_empty
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import MOST_CHARACTERS, too_long

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}
_ROLES = ("system", "developer", "user", "human", "assistant", "tool")
_READ = {"role", "content", "from", "value", "weight", "tool_calls", "function_call"}
_OF_RESULTS = ("tool_call_id", "name")


def read_messages(value: Any, location: str, reading: Reading) -> list[Message]:
    """Return the messages, and tell `reading` which of their entries are left out."""
    entries = decoded(value, location)
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        raise JobError(f"{location} must be a list of objects with role and content")
    messages = []
    for number, entry in enumerate(entries, 1):
        given = {key: own for key, own in entry.items() if own is not None}  # as Parquet fills in
        messages.append(message := _message(given, location, number))
        if message["role"] not in _ROLES:
            reading.notes["messages with an unknown role, which are read but not learnt"] += 1
        reading.leave_out(f"a message's {key}" for key in given if key not in {*_READ, *message})
    if sum(len(message["content"]) for message in messages) > MOST_CHARACTERS:
        raise too_long(location)
    return messages


def require_an_answer(messages: list[Message], location: str) -> None:
    if not any(map(is_learnt, messages[1:])):
        raise JobError(
            f"{location} has no answer: no message after the first has the role assistant, and a "
            "weight other than 0"
        )


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def read_tools(value: Any, location: str) -> list[Any]:
    tools = decoded(value, location)
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise JobError(f"{location} must be a list of objects that each describe a tool")
    return _plain_json(tools, location)


def _message(entry: Mapping[str, Any], location: str, number: int) -> Message:
    is_sharegpt = "role" not in entry and "from" in entry
    who, what = ("from", "value") if is_sharegpt else ("role", "content")
    role = as_text(entry.get(who), f"{location}, {who} {number}").strip().lower()
    calls = entry.get("tool_calls") or entry.get("function_call")
    text = _content(entry.get(what, "" if calls else None), f"{location}, {what} {number}")
    if is_sharegpt and role == "function_call":
        calls, text = text, ""
    if is_sharegpt or (role == "function" and "name" in entry):
        role = _SHAREGPT_ROLES.get(role, role)
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = _calls(calls, f"{location}, the tool call in message {number}")
    for key in _OF_RESULTS:
        if role == "tool" and key in entry:
            message[key] = as_text(entry[key], f"{location}, {key} {number}")
    if (weight := entry.get("weight", 1)) not in (0, 1):
        raise JobError(f"{location}, weight {number} must be 0, to leave the turn unlearnt, or 1")
    return message | ({} if weight else {"weight": 0})


def _content(value: Any, location: str) -> str:
    if not isinstance(value, list):
        return as_text(value, location)
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in value]
    if not all(isinstance(text, str) for text in texts):
        raise JobError(f"{location} has a part that is not text, such as an image; remove it")
    return as_text("\n".join(map(str, texts)), location)


def _calls(value: Any, location: str) -> list[dict[str, Any]]:
    given, calls = decoded(value, location), []
    for call in given if isinstance(given, list) else [given]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise JobError(f"{location} needs a name and arguments")
        arguments = {} if is_empty(function.get("arguments")) else function["arguments"]
        with contextlib.suppress(JobError):  # chat templates take an object, or else any text
            arguments = decoded(arguments, location)
        own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(own | ({"id": call["id"]} if call.get("id") else {}))
    return _plain_json(calls, location)


def _plain_json(value: Any, location: str) -> Any:
    try:
        return json.loads(as_text(json.dumps(value, ensure_ascii=False, default=str), location))
    except (TypeError, ValueError, RecursionError):
        raise JobError(f"{location} cannot be written as JSON") from None
