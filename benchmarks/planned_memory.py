"""Holds the memory that `fsdp-dp plan` estimates against the peak of the job's first steps.

torchrun --standalone --nproc-per-node 2 -m benchmarks.planned_memory
"""

import argparse
import contextlib
import functools
import gc
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import harness, memory
from benchmarks.harness import say
from benchmarks.workloads import SIZES, Workload
from fsdp_dp.job import train
from fsdp_dp.job.config import load_config
from fsdp_dp.job.data.records import Records
from fsdp_dp.job.memory import Memory
from fsdp_dp.job.output import OutputDir
from fsdp_dp.job.rank import StopRequest, gathered

_STEPS = 3  # the optimizer's state exists from the second, which is checked


class Case(NamedTuple):
    family: str | None = "llama"  # None for the byte model
    keys: str = ""
    examples: int = 8  # in a micro-batch
    length: int = 128
    parts: int = 2  # micro-batches in a draw
    vocabulary: int | None = None


CHECKPOINTED = "train.activation_checkpointing=true"
CASES = {
    "bytes": Case(None, examples=32),
    "llama": Case(),
    "one part": Case(parts=1),
    "few tokens": Case(examples=2, length=32),
    "long": Case(examples=2, length=1024),
    "ddp": Case(keys="parallel.strategy=ddp"),
    "bf16": Case(keys="precision=bf16"),
    "lora": Case(keys="lora.rank=16"),
    "checkpointed": Case(keys=CHECKPOINTED, examples=16),
    "one pass": Case(keys=f"{CHECKPOINTED} train.clipping_memory=inf", examples=16),
    "per block": Case(keys=f"{CHECKPOINTED} privacy.clipping=per_block", examples=16),
    "vocabulary": Case(examples=4, length=512, vocabulary=32000),
    "whole logits": Case(keys="train.chunked_loss=false", vocabulary=32000),
    "gpt2": Case("gpt2"),
    "bert": Case("bert", "task=text_classification data.classes=10"),
    "t5": Case("t5", "task=seq2seq"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    options = parser.parse_args()
    harness.require_known(parser, options.cases, CASES)
    with harness.ranks() as device, tempfile.TemporaryDirectory() as own:
        say(f"{harness.hardware(device)}, {options.size} models\n")
        harness.heading("Case", "Planned (MiB)", "Measured (MiB)", "Ratio")
        for name in options.cases or CASES:
            folder = Path(gathered(own)[0]) / name.replace(" ", "-")
            with contextlib.redirect_stdout(io.StringIO()):  # the job's lines would split the table
                planned, measured = compare(CASES[name], options.size, folder, device)
            sizes = (f"{size / 2**20:.0f}" for size in (planned, measured))
            say(name, *sizes, f"{planned / measured:.2f}×")


def compare(case: Case, size: str, folder: Path, device: torch.device) -> tuple[float, int]:
    """Return the planned and the measured bytes. Every record is drawn, and is of full length."""
    ranks = dist.get_world_size()
    count = ranks * case.examples * case.parts
    if harness.is_first_rank():
        _write_model_and_data(case, size, folder, count)
    dist.barrier()
    keys = [
        *([f"model.name={folder}"] if case.family else []),
        f"data.path={folder / 'data.csv'} data.eval_fraction=0 data.max_length={case.length}",
        f"train.batch_size={count} train.max_physical_batch_size={case.examples}",
        f"privacy.noise_multiplier=1 precision=fp32 {case.keys}",
    ]
    config = load_config("distilgpt2" if case.family else "quickstart", " ".join(keys).split())
    records, output = Records(config), OutputDir(folder / "run", config, "")
    planned = sum(Memory(config, records.units, ranks, ranks).parts(case.examples).values())
    if harness.is_first_rank():
        output.claim()
    gc.collect()
    job = train.Job(config, records, output, device)
    job.prepare()
    step = functools.partial(job.step, job.batches(), StopRequest())
    peak = memory.peak_of_run_on_gpu if device.type == "cuda" else memory.peak_of_run
    return planned, max(gathered(peak(step, _STEPS)))


def _write_model_and_data(case: Case, size: str, folder: Path, count: int) -> None:
    workload = Workload(title="", family=case.family or "llama", length=case.length).changed(size)
    workload = workload.changed(vocabulary=case.vocabulary or workload.vocabulary)
    workload.model(torch.device("cpu")).save_pretrained(folder)  # type: ignore[operator]
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(workload.vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    ids = np.random.default_rng(0).integers(30, 60, (count, case.length))
    texts = [" ".join(f"w{n}" for n in row) for row in ids]
    lines = [f"{text},{n % 10}" for n, text in enumerate(texts)]
    if case.family == "t5":
        lines = [f"{text},{text}" for text in texts]
    head = "prompt,completion" if case.family == "t5" else "text,label"
    (folder / "data.csv").write_text("\n".join([head, *lines]))


if __name__ == "__main__":
    main()
