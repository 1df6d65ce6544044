"""Runs a recipe with several settings on public data, and prints the accuracy of each.

python -m benchmarks.tuning distilbert-lora validation "train.learning_rate=1e-3" "lora.rank=4"
python -m benchmarks.tuning fashion-mnist test "seed=1 train.ema=0.99" "seed=2 train.ema=0.99"

Each quoted group of overrides is one run, on one process. `validation` holds out a part of the
training records, to choose settings by. `test` trains on all of them.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import wordnet
from fsdp_dp.job.config import load_config
from fsdp_dp.job.data.records import Records
from fsdp_dp.job.train import train

LABELS = list(wordnet.CATEGORIES.values())


def on_wordnet(folder: Path, split: str) -> list[str]:
    wordnet.main(str(file := folder / "wordnet.jsonl"))
    keys = [f"data.path={file}", f"data.labels={','.join(LABELS)}", "data.max_length=32"]
    if split == "test":
        return [*keys, "data.eval_fraction=0.025"]
    kept = Records(load_config("distilbert", [*keys, "data.eval_fraction=0.025"])).train
    file.write_text("".join(json.dumps(kept[index]) + "\n" for index in range(len(kept))))
    return [*keys, "data.eval_fraction=0.05"]  # the hashes below 0.025 are gone


def main(recipe: str, split: str, *runs: str) -> None:
    if split not in ("validation", "test"):
        sys.exit(__doc__)
    warnings.filterwarnings("ignore", "This ε holds only while the seed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("| Settings | σ | ε | Accuracy | CPU seconds |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        data = ["data.eval_path=null", "data.eval_fraction=0.1"] * (split == "validation")
        data = on_wordnet(Path(name), split) if recipe.startswith("distilbert") else data
        for number, overrides in enumerate(runs):
            folder, began = Path(name, str(number)), time.process_time()
            given = [*data, "seed=0", "parallel.strategy=ddp", f"output_dir={folder}"]
            with contextlib.redirect_stdout(io.StringIO()):
                train(
                    load_config(recipe, [*given, *overrides.split()]), recipe, torch.device("cpu")
                )
            record = json.loads((folder / "privacy.json").read_text())
            last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
            print(
                f"| {overrides} | {record['noise_multiplier']:.3f} | {record['epsilon']:.2f} "
                f"| {last['eval_accuracy']:.2%} | {time.process_time() - began:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
