"""Times DPTrainer beside Hugging Face's stock Trainer, on texts of uneven length.

python -m benchmarks.trainer
torchrun --standalone --nproc-per-node 2 -m benchmarks.trainer

Each contender trains one epoch. Its time runs from the first step to the last, with the checked
ones, and is divided by the tokens that are not padding.
"""

import argparse
import gc
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks import harness
from benchmarks.harness import say
from benchmarks.workloads import SIZES, Workload
from fsdp_dp.integrations.transformers import DPTrainer, PrivacyArguments

MEDIAN, NINTH_DECILE, LONGEST = 27, 86, 256  # tokens in a record
PER_DEVICE, ACCUMULATED = 8, 16
BUDGET = 1024  # tokens, about what a batch of the stock Trainer has with its padding


class Contender(NamedTuple):
    title: str
    private: bool
    sorts: bool = False
    packs: bool = False
    budget: int | None = None


CONTENDERS = {
    "stock": Contender("Trainer", False),
    "stock-sorted": Contender("Trainer, grouped by length", False, sorts=True),
    "stock-packed": Contender("Trainer, packed", False, packs=True),
    "default": Contender("DPTrainer", True, sorts=True),
    "unsorted": Contender("DPTrainer, not sorted", True),
    "budget": Contender(f"DPTrainer, {BUDGET} tokens at once", True, sorts=True, budget=BUDGET),
    "packed": Contender("DPTrainer, packed", True, sorts=True, packs=True),
}


class Meter(transformers.TrainerCallback):
    """Counts the tokens that a collator gives to the steps, and takes their time."""

    def __init__(self, collator: Any, clock: Callable[[], float]) -> None:
        self._collator, self._clock = collator, clock
        self.real = self.computed = 0
        self.began = self.ended = 0.0

    def collate(self, records: list[dict[str, list[int]]]) -> Any:
        batch = self._collator(records)
        self.real += sum(len(record["input_ids"]) for record in records)
        self.computed += batch["input_ids"].numel()
        return batch

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.real, self.computed, self.began = 0, 0, self._clock()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps:
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.ended = self._clock()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contenders", nargs="*", help=f"all by default: {', '.join(CONTENDERS)}")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--json", type=Path, help="append the rows, for benchmarks.chart")
    options = parser.parse_args()
    harness.require_known(parser, options.contenders, CONTENDERS)

    with harness.ranks() as device:
        precision = "bf16" if options.bf16 else "fp32"
        say(f"{harness.hardware(device)}, {precision}, {options.size} Llama\n")
        harness.heading(
            "Contender", "Tokens per real one", "µs per real token", "Ratio", "Set-up and end (s)"
        )
        run(CONTENDERS["stock"], device, options, steps=1, accumulated=2)  # imports and caches
        stock = None
        for name in dict.fromkeys(["stock", *(options.contenders or CONTENDERS)]):
            row = run(CONTENDERS[name], device, options, options.steps, ACCUMULATED)
            stock = stock or row["microseconds"]
            report(row | {"ratio": round(row["microseconds"] / stock, 3)}, options.json)


def texts(count: int, vocabulary: int) -> list[dict[str, list[int]]]:
    generator = np.random.default_rng(0)
    spread = math.log(NINTH_DECILE / MEDIAN) / statistics.NormalDist().inv_cdf(0.9)
    lengths = generator.lognormal(math.log(MEDIAN), spread, count).round().clip(2, LONGEST)
    return [{"input_ids": generator.integers(1, vocabulary, int(n)).tolist()} for n in lengths]


def collator(packs: bool) -> Any:
    if packs:
        return transformers.DataCollatorWithFlattening()
    words = Tokenizer(WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def run(
    contender: Contender,
    device: torch.device,
    options: argparse.Namespace,
    steps: int,
    accumulated: int,
) -> dict[str, Any]:
    gc.collect()
    workload = Workload(title="", length=LONGEST).changed(options.size)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    clock = time.process_time if options.cpu_time else time.perf_counter
    meter = Meter(collator(contender.packs), clock)
    grouped = contender.sorts and not contender.private
    with tempfile.TemporaryDirectory() as folder:
        arguments = {
            "model": workload.model(device),
            "args": transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=PER_DEVICE,
                gradient_accumulation_steps=accumulated,
                num_train_epochs=1,
                train_sampling_strategy="group_by_length" if grouped else "random",
                use_cpu=device.type == "cpu",
                bf16=options.bf16,
                save_strategy="no",
                disable_tqdm=True,
            ),
            "train_dataset": texts(steps * accumulated * PER_DEVICE * ranks, workload.vocabulary),
            "data_collator": meter.collate,
            "callbacks": [meter],
        }
        if contender.private:
            privacy = PrivacyArguments(
                noise_multiplier=1.0,
                noise_seed=0,  # so that the draws repeat. The cipher is the same.
                sort_by_length=contender.sorts,
                max_physical_tokens=contender.budget,
            )
            trainer = DPTrainer(**arguments, privacy=privacy)
        else:
            trainer = transformers.Trainer(**arguments)
        trainer.remove_callback(transformers.PrinterCallback)
        began = clock()
        trainer.train()
        whole, seconds = clock() - began, meter.ended - meter.began
    tokens = torch.tensor([meter.real, meter.computed], device=device)
    if dist.is_initialized():
        dist.all_reduce(tokens)
    real, computed = tokens.tolist()
    return {
        "contender": contender.title,
        "private": contender.private,
        "tokens_per_real": round(computed / real, 3),
        "microseconds": round(1e6 * seconds / real, 3),
        "other_seconds": round(whole - seconds, 2),
    }


def report(row: dict[str, Any], path: Path | None) -> None:
    times = f"{row['microseconds']:.4g}", f"{row['ratio']:.2f}×", f"{row['other_seconds']:.1f}"
    say(row["contender"], f"{row['tokens_per_real']:.2f}", *times)
    if path and harness.is_first_rank():
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(row | {"benchmark": "trainer"}, ensure_ascii=False), file=file)


if __name__ == "__main__":
    main()
