"""Estimates the peak of a rank's tensors over a job's steps, the checked ones included."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fsdp_dp.clipping.head.chunks import default_chunk
from fsdp_dp.job import footprint
from fsdp_dp.job.data.records import Records
from fsdp_dp.job.errors import JobError, first_line
from fsdp_dp.job.footprint import Footprint
from fsdp_dp.job.loss import may_be_chunked
from fsdp_dp.job.model import quantization
from fsdp_dp.job.model.build import Model
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks import load_task
from fsdp_dp.parallel.blocks import find_blocks

_USABLE = 0.8  # of a device's memory. The rest is for torch, its allocator and the estimate's error
_INPUTS = {
    "causal_lm": ("input_ids",),
    "dpo": ("input_ids",),
    "token_classification": ("input_ids", "attention_mask"),
    "seq2seq": ("input_ids", "attention_mask", "decoder_input_ids"),
    "text_classification": ("input_ids", "attention_mask"),
}


class Memory:
    """For records of full length, of which `units` can be drawn. `image` is the shape of one."""

    def __init__(
        self, config: Config, units: int, ranks: int, per_node: int, image: Sequence[int] = ()
    ) -> None:
        self._config, train, setting = config, config.train, config.precision.checked()
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._shards = config.parallel.shard_count(ranks, per_node)
        self._computed = 4 if setting.dtype == "float32" else 2
        self._stored = 4 if setting.mixed else self._computed
        drawn = train.batch_size + 3 * math.sqrt(train.batch_size * (1 - train.batch_size / units))
        self.largest_share = math.ceil(drawn / ranks) * (config.data.max_records_per_user or 1)

        model = Model(config, weights=False)
        module, blocks = model.module, list(find_blocks(model.module))
        self.total, self.trained = _count(module), _count(module, trained=True)
        self.bytes_per_band = 4 * self.trained / ranks
        self._weights: float = self.total * self._stored
        if bits := config.model.quantization:
            spared = self._stored - quantization.BYTES[bits]
            self._weights -= spared * quantization.count_weights(module)
        self._block = max(map(_count, blocks), default=0)
        self._trained_block = max((_count(block, trained=True) for block in blocks), default=0)
        self._root = self.total - sum(map(_count, blocks))
        self._trained_root = self.trained - sum(_count(block, trained=True) for block in blocks)
        self._chunked = may_be_chunked(config, model)
        self.obstacle: str | None = None  # why the activations are left out
        try:
            self._each = self._trace(model, image)
        except Exception as error:  # such as a layer that asks for a tensor's values
            self._each, self.obstacle = Footprint(), first_line(error)

    def parts(self, most: int) -> dict[str, float]:
        """Return the bytes at the peak by kind, if a micro-batch has at `most` so many records."""
        config, train, records = self._config, self._config.train, min(most, self.largest_share)
        rows = config.rows_per_record
        if tokens := train.max_physical_tokens:
            records = min(records, max(tokens // (rows * config.data.max_length), 1))
        moments = 2 if train.optimizer == "adamw" else int(train.momentum > 0)
        lasting = {
            "weights": self._weights / self._shards,
            "optimizer": self.trained * self._stored * moments / self._shards,
            "average of the weights": self.trained * 4 * bool(train.ema) / self._shards,
        }
        buffers = {"earlier steps' noise": (config.privacy.bands - 1) * self.bytes_per_band}
        phases = self._phases(records * rows, split=records < self.largest_share)
        worst = max(phases, key=lambda phase: sum(phase.values()))
        parts = (worst if config.parallel.cpu_offload else lasting | worst) | buffers
        return {name.format(records): size for name, size in parts.items() if size}

    def most_records(self, capacity: float) -> int:
        """Return the largest micro-batch that is of use and fits a device of this `capacity`."""
        fix = "set train.max_physical_batch_size to a number"
        if self.obstacle:
            raise JobError(f"the model's memory cannot be estimated ({self.obstacle}); {fix}")
        least = self._config.data.max_records_per_user or 1
        for records in range(self.largest_share, least - 1, -1):
            if sum(self.parts(records).values()) <= _USABLE * capacity:
                return records
        raise JobError(
            f"the smallest micro-batch would take {in_words(sum(self.parts(least).values()))} of a "
            f"rank's {in_words(capacity)}; lower data.max_length, use more ranks, lora.rank or "
            f"train.activation_checkpointing, or {fix}"
        )

    def _phases(self, records: int, split: bool) -> list[dict[str, float]]:
        """Return what is alive at each moment at which a step may peak."""
        config, each, train = self._config, self._each, self._config.train
        sharded, share = config.parallel.strategy != "ddp", 4 * self.trained / self._shards
        block = records * max((n for b, n in each.saved.items() if b is not None), default=0)
        recomputed = block if train.activation_checkpointing else 0
        saved_each = each.saved[None] + each.block_inputs if recomputed else each.saved.total()
        saved = records * saved_each
        logits = 4.0 * records * each.outputs
        # The whole logits' gradient is what the head keeps. A chunk's comes on top of that.
        for_loss, extra, head = 3 * logits, 0.0, records * each.head.kept
        if self._chunked:
            chunk = min(logits, 4 * default_chunk(self._device))
            extra = logits if logits == chunk else chunk / 4
            for_loss = chunk * (1 + (logits == chunk)) * (1 + (self._computed == 2) / 2)
            if logits > chunk and each.head.kept < each.head.gradient:
                head = records * each.head.input + sharded * each.head.gradient * self._computed / 4
        inner = records * sum(layer.kept for layer in each.layers if layer.block is not None)
        outer = head + records * sum(layer.kept for layer in each.layers if layer.block is None)
        kept, twice = inner, False
        if config.privacy.clipping in ("per_block", "per_layer"):
            kept = 0
        elif recomputed:
            default = share + 2 * (0 if self._chunked else logits * self._computed / 4)
            budget = default if train.clipping_memory is None else train.clipping_memory
            kept, twice = min(inner, budget), budget < inner

        earlier = {"clipped sum": share * split}
        root = {"gathered weights": sharded * self._root * self._computed}
        both = {"gathered weights": sharded * (self._root + 2 * self._block) * self._computed}
        activations, clipping = "activations of {} records", "per-example gradients of {} records"
        passing = recomputed if kept < inner else block / 2
        at_head = extra + head if self._chunked else max(logits, head)
        in_transit = 4 * sharded * max(2 * self._trained_block, self._trained_root)
        return [
            earlier | root | {activations: saved, "logits": for_loss},
            # A check runs the forward again, and a probe the backward.
            both | {activations: saved + 0.4 * block, "logits": for_loss},
            both | {activations: saved + recomputed, "logits": for_loss * 2 / 3},
            # The backward's start and its end.
            earlier | both | {activations: saved + block / 2, "logits": at_head},
            earlier
            | root
            | {activations: passing, clipping: outer + kept, "logits": extra * twice},
            {
                "clipped sum": share * (1 + split),
                "gradients in transit": in_transit,
                clipping: outer,
            },
            # On a GPU, Adam takes the root of all second moments at once.
            {"clipped sum": share, "optimizer's step": share * (self._device.type == "cuda")},
        ]

    def _trace(self, model: Model, image: Sequence[int]) -> Footprint:
        config, settings, examples = self._config, model.settings, footprint.EXAMPLES
        dtype = torch.float32 if self._computed == 4 else torch.bfloat16
        inputs: dict[str, Tensor] = {}
        for name in _INPUTS.get(config.task, ()):
            inputs[name] = torch.ones(examples, config.data.max_length, dtype=torch.long)
            inputs[name][0, -1] = 0  # padding, without which a mask is left out
        if not inputs:
            side = int(np.max(getattr(settings, "image_size", 224 if settings else 28)))
            image = image or (getattr(settings, "num_channels", 3 if settings else 1), side, side)
            inputs["pixel_values"] = torch.zeros(examples, *image, dtype=dtype)
        if settings is not None:
            settings.pad_token_id = 0
        model.train()
        forward = functools.partial(model.logits, inputs, self._device)
        return footprint.trace(model.module, forward, dtype, self._device)


def image_shape(config: Config, records: Records) -> tuple[int, ...]:
    """Return the shape in which the model gets an image, if the task is on images."""
    if config.task != "image_classification":
        return ()
    inputs, _ = load_task(config, None).collate([records.train[0]])
    return tuple(inputs["pixel_values"].shape[1:])


def capacity_here(per_node: int) -> float:
    """Return the bytes of one rank's device on this machine."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties().total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / per_node


def in_words(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _count(module: nn.Module, trained: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained)
