"""How well synthetic text trains a classifier, which is scored on real text that was held out.

python -m benchmarks.synthetic FOLDER [KEY=VALUE ...]

It trains the recipe `synthetic` on the definitions of `benchmarks.wordnet`, with those overrides.
The classifier is naive Bayes on words, which has nothing to tune and knows no English beforehand.
What FOLDER holds from an earlier call is used again.
"""

import itertools
import json
import math
import random
import re
import subprocess
import sys
import zlib
from collections import Counter
from pathlib import Path

import torch

from benchmarks import wordnet
from fsdp_dp.job.config import load_config
from fsdp_dp.job.synthesis.requests import Requests
from fsdp_dp.job.synthesis.sampling import Sampler

COUNT, LABELS = 2000, list(wordnet.CATEGORIES.values())

Rows = list[dict[str, str]]


def read(path: Path) -> Rows:
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def write(path: Path, rows: Rows) -> None:
    path.write_text("".join(json.dumps({k: r[k] for k in ("text", "label")}) + "\n" for r in rows))


def words(row: dict[str, str]) -> set[str]:
    return set(re.findall(r"[a-z]+", row["text"].lower()))


def accuracy(training: Rows, held_out: Rows) -> float:
    counts = {label: Counter[str]() for label in LABELS}
    for row in training:
        counts[row["label"]].update(words(row))
    known = set().union(*counts.values())
    totals = {label: own.total() + len(known) for label, own in counts.items()}

    def likeliest(seen: set[str]) -> str:
        return max(
            LABELS, key=lambda c: sum(math.log((counts[c][w] + 1) / totals[c]) for w in seen)
        )

    return sum(likeliest(words(row) & known) == row["label"] for row in held_out) / len(held_out)


def from_the_untuned_model(overrides: list[str]) -> Rows:
    """It gets the same prompts. New adapters add nothing to it."""
    config = load_config("synthetic", overrides)
    requests, rows = Requests(config, None, None), []
    sampler, waiting = Sampler(config, torch.device("cpu"), 1.0, 1.0), iter(requests)
    torch.manual_seed(0)
    while batch := list(itertools.islice(waiting, min(250, COUNT - len(rows)))):
        answers = sampler.answers([request.record for request in batch])
        rows += [requests.row(r, text) for r, (text, _) in zip(batch, answers, strict=True)]
    return rows


def main(name: str, *more: str) -> None:
    (folder := Path(name)).mkdir(exist_ok=True)
    wordnet.main(str(folder / "all.jsonl"))
    distinct = list({row["text"]: row for row in read(folder / "all.jsonl")}.values())
    training, held_out = (
        [row for row in distinct if (zlib.crc32(row["text"].encode()) % 10 == 0) == side]
        for side in (False, True)
    )
    write(folder / "real.jsonl", training)
    run, command = folder / "run", [sys.executable, "-m", "fsdp_dp"]
    overrides = [f"data.path={folder / 'real.jsonl'}", f"data.labels={','.join(LABELS)}"]
    overrides += ["data.eval_fraction=0", "data.max_length=32", f"output_dir={run}", *more]
    if not (run / "privacy.json").exists():
        subprocess.run([*command, "train", "synthetic", *overrides], check=True)
    if not (run / "synthetic.jsonl").exists():
        options = [f"--count={COUNT}", "--batch-size=250", "--seed=0"]
        subprocess.run([*command, "generate", str(run), *options], check=True)
    if not (folder / "untuned.jsonl").exists():
        write(folder / "untuned.jsonl", from_the_untuned_model(overrides))

    shuffled = random.Random(0).sample(training, len(training))
    by_label = ([row for row in shuffled if row["label"] == label] for label in LABELS)
    epsilon = json.loads((run / "privacy.json").read_text())["epsilon"]
    sources = {
        "real": training,
        "real, as many of each label": [r for own in by_label for r in own[: COUNT // len(LABELS)]],
        f"synthetic, at epsilon {epsilon:.2f}": read(run / "synthetic.jsonl"),
        "the untuned model": read(folder / "untuned.jsonl"),
    }
    print(f"| Text | Records | Accuracy on {len(held_out):,} real ones |\n|---|---|---|")
    for source, rows in sources.items():
        print(f"| {source} | {len(rows):,} | {accuracy(rows, held_out):.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
