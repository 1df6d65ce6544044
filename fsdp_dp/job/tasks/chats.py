"""Writes a chat out by the tokenizer's template, and finds the answers in that text."""

import functools
import json
from typing import Any

from fsdp_dp.job.data.chats import Message, is_learnt
from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.tasks.tokens import Bytes

DROPPED = "with text that the chat template drops"


class Chats:
    def __init__(self, tokens: Bytes, most_turns: int) -> None:
        self._tokens, self._most_turns = tokens, most_turns

    def turns(self, record: Record) -> list[tuple[str, bool]]:
        """Cut the text where the model would begin and end each answer that it learns."""
        messages, tools = self._for_the_template(record)
        turns, done = [], ""
        for index, message in enumerate(messages):
            if index == 0 or not is_learnt(message):
                continue
            for learnt in False, True:  # up to the answer, and then with it
                text = self._tokens.chat(messages[: index + learnt], not learnt, tools)
                if not text.startswith(done):
                    raise JobError(
                        "the chat template rewrites earlier turns, so the answers cannot be told "
                        "apart; give prompts and completions instead"
                    )
                turns.append((text[len(done) :], learnt))
                done = text
            if len(turns) > self._most_turns:  # the rest is cut off in any case
                break
        return turns

    def drops_text(self, record: Record) -> bool:
        """Tell whether the template leaves some out, as many do for roles that they do not know."""
        messages, tools = self._for_the_template(record)
        answers = [n for n, own in enumerate(messages[: self._most_turns]) if n and is_learnt(own)]
        if not answers:
            return False
        text = self._tokens.chat(read := messages[: answers[-1] + 1], False, tools)
        # A tool's result may be written as JSON.
        return any(own["content"].strip() not in text for own in read if own["role"] != "tool")

    def _for_the_template(self, record: Record) -> tuple[list[Message], list[Any] | None]:
        messages, tools, system = record["messages"], record.get("tools"), record.get("system")
        uses_tools = tools or any("tool_calls" in message for message in messages)
        if uses_tools and not self._knows_tools:
            system = "\n\n".join(filter(None, [system, tools and _tagged("tools", tools)]))
            messages, tools = list(map(_as_plain_turn, messages)), None
        if system and messages[0]["role"] == "system":
            if messages[0]["content"] != system:
                system = f"{messages[0]['content']}\n\n{system}"
            messages = messages[1:]
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        return messages, tools or None

    @functools.cached_property
    def _knows_tools(self) -> bool:
        """Tell whether the template writes out tools, calls and results. Many drop them."""
        function = {
            "name": "lamp",
            "description": "<1>",
            "parameters": {"type": "object", "properties": {}},
        }
        call = {
            "type": "function",
            "id": "123456789",
            "function": {"name": "lamp", "arguments": {"on": "<2>"}},
        }
        messages = [
            {"role": "user", "content": "Light, please."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "<3>", "name": "lamp", "tool_call_id": "123456789"},
        ]
        try:
            text = self._tokens.chat(messages, True, [{"type": "function", "function": function}])
        except JobError:
            return False
        return all(f"<{number}>" in text for number in (1, 2, 3))


def _as_plain_turn(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = [_tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>{json.dumps(value, ensure_ascii=False)}</{tag}>"
