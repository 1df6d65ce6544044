"""Samples answers from a run's model, which this rank holds whole."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.model.build import Model
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks import load_task
from fsdp_dp.precision.models import store_in


class Sampler:
    """A `temperature` of 0 takes the likeliest token."""

    def __init__(
        self, config: Config, device: torch.device, temperature: float, top_p: float
    ) -> None:
        self._model, self._device, self._length = Model(config), device, config.data.max_length
        self._task = cast(Any, load_task(config, self._model.settings))
        self._temperature, self._top_p = temperature, top_p
        self._is_causal = config.task != "seq2seq"
        half = device.type == "cuda" and config.precision.checked().dtype == "bfloat16"
        store_in(torch.bfloat16 if half else torch.float32, self._model.module, ())
        self._model.module.to(device).eval()
        generation = getattr(self._model.module, "generation_config", None)
        stated = getattr(generation, "eos_token_id", None)
        ends = [self._task.tokens.end, *(stated if isinstance(stated, list) else [stated])]
        if config.data.messages_column and "completion" not in config.columns:
            ends += self._task.tokens.after_an_answer()
        self._ends = [token for token in ends if token is not None]

    @torch.no_grad()
    def answers(self, records: list[Record]) -> list[tuple[str, bool]]:
        """Return each one's text, and whether it has ended within the length that was trained."""
        prompts: list[list[int]] = [self._task.prompt_ids(record) for record in records]
        if self._is_causal and max(map(len, prompts)) > self._length:
            raise JobError(f"a prompt is longer than the run's {self._length} tokens; shorten it")
        room = [self._length + 1 - len(ids) if self._is_causal else self._length for ids in prompts]
        sample = self._step_by_step if self._model.settings is None else self._by_transformers
        found = []
        for prompt, tokens, most in zip(prompts, sample(prompts, room), room, strict=True):
            end = next((n for n, token in enumerate(tokens[:most]) if token in self._ends), most)
            # Some tokenizers drop the space that a text begins with.
            start = prompt if self._is_causal else []
            before, text = (self._task.tokens.text(start + own) for own in ([], tokens[:end]))
            found.append((text[len(before) :], end < most))
        return found

    def _by_transformers(self, prompts: list[list[int]], room: list[int]) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        # Padding on the left takes the room of the shorter prompts, so only like ones go together.
        for most in set(room):
            places = [place for place, own in enumerate(room) if own == most]
            found |= zip(places, self._generate([prompts[n] for n in places], most), strict=True)
        return [found[place] for place in range(len(prompts))]

    def _generate(self, prompts: list[list[int]], most: int) -> list[list[int]]:
        ids, mask = self._padded(prompts), self._padded([[1] * len(own) for own in prompts])
        options: dict[str, Any] = {"do_sample": self._temperature > 0, "num_beams": 1}
        if self._temperature:  # in place of what the base model's makers have set
            options |= {"temperature": self._temperature, "top_p": self._top_p, "top_k": 0}
        if not self._is_causal:
            options["decoder_start_token_id"] = self._task.first_token
        module: Any = self._model.module
        tokens = module.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=most,
            eos_token_id=self._ends,
            pad_token_id=self._task.tokens.padding,
            repetition_penalty=1.0,
            use_cache=True,
            **options,
        )
        return tokens[:, ids.shape[1] if self._is_causal else 1 :].tolist()

    def _step_by_step(self, prompts: list[list[int]], room: list[int]) -> list[list[int]]:
        """A model that is not from transformers has no cache, and gets its rows at full length."""
        if not self._is_causal:
            raise JobError(
                "generate takes no sequence-to-sequence model that is not from transformers"
            )
        found: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        while going:
            rows = [prompts[place] + found[place] for place in going]
            ids = self._padded(rows)
            ids = F.pad(ids, (0, self._length - ids.shape[1]))
            logits = self._model.logits({"input_ids": ids}, self._device).view(*ids.shape, -1)
            last = logits[torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows])]
            for place, token in zip(going, self._draw(last.float()).tolist(), strict=True):
                found[place].append(token)
            going = [n for n in going if len(found[n]) < room[n] and found[n][-1] not in self._ends]
        return found

    def _draw(self, logits: Tensor) -> Tensor:
        if not self._temperature:
            return logits.argmax(1)
        chances, tokens = (logits / self._temperature).softmax(1).sort(1, descending=True)
        chances[chances.cumsum(1) - chances > self._top_p] = 0
        return tokens.gather(1, chances.multinomial(1))[:, 0]

    def _padded(self, rows: list[list[int]]) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=self._device)
