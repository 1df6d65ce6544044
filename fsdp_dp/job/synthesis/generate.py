"""Deals the batches to the ranks, and writes their records with the run's privacy record."""

import csv
import itertools
import json
import math
import secrets
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from fsdp_dp.figures import rounded_up
from fsdp_dp.files import sync
from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.rank import gathered, seed_torch
from fsdp_dp.job.record_files import write_record
from fsdp_dp.job.schema import GenerateSettings
from fsdp_dp.job.spending import latest_record
from fsdp_dp.job.synthesis.requests import Requests
from fsdp_dp.job.terminal import say

_COUNT = 1000  # records, unless prompts set their number


class Generation:
    """Building one checks all that needs no model."""

    def __init__(self, settings: GenerateSettings) -> None:
        self._settings, run = settings, settings.run
        if not (run / "config.yaml").is_file() or not (run / "model" / "privacy.json").is_file():
            raise JobError(f"{run} holds no finished run; name the output_dir of one")
        overrides = [f"start_from={run}"]
        if (run / "model" / "tokenizer_config.json").is_file():
            overrides.append(f"model.tokenizer={run / 'model'}")
        self._config = load_config(str(run / "config.yaml"), overrides)
        self._requests = Requests(self._config, settings.labels, settings.prompts)
        self._count = settings.count or self._requests.natural_count or _COUNT
        self._output = settings.output or run / "synthetic.jsonl"
        if self._output.suffix.lower() not in (".jsonl", ".csv"):
            raise JobError(f"--output must end in .jsonl or .csv, got {self._output}")
        if self._output.exists():
            raise JobError(f"{self._output} exists; remove it, or choose another --output")
        self._record = latest_record(run / "model")

    def run(self, device: torch.device) -> None:
        """All ranks call this. With one seed and batch size, their number does not matter."""
        from fsdp_dp.job.synthesis.sampling import Sampler

        settings, rank, ranks = self._settings, dist.get_rank(), dist.get_world_size()
        seed = gathered(secrets.randbits(63) if settings.seed is None else settings.seed)[0]
        sampler = Sampler(self._config, device, settings.temperature, settings.top_p)
        waiting, size = itertools.islice(self._requests, self._count), settings.batch_size
        writer = _Writer(self._output, self._count) if rank == 0 else None
        for first in range(0, math.ceil(self._count / size), ranks):
            own = list(itertools.islice(waiting, size * ranks))[size * rank :][:size]
            seed_torch(seed, first + rank)
            answers = sampler.answers([request.record for request in own]) if own else []
            rows = [
                (self._requests.row(r, text), ended)
                for r, (text, ended) in zip(own, answers, strict=True)
            ]
            for part in gathered(rows):
                if writer:
                    writer.write(part)
        if writer:
            self._finish(writer)

    def _finish(self, writer: "_Writer") -> None:
        settings, record = self._settings, self._record
        beside = self._output.with_name(f"{self._output.name}.privacy.json")
        how = {"records": self._count, "temperature": settings.temperature, "top_p": settings.top_p}
        notes = ["The prompts are taken to be public."] if settings.prompts else []
        write_record(beside, record | {"notes": [*record["notes"], *notes], "synthetic": how})
        writer.finish()
        sign = "is approximately" if record["epsilon_is_approximate"] else "="
        guarantee = (
            f"epsilon {sign} {rounded_up(record['epsilon']):g} at delta = {record['delta']:g}, per "
            f"{record['unit']}; keep {beside.name} with it"
        )
        if record["epsilon"] == math.inf:
            guarantee = "The run had no noise: they are not private."
        say(
            f"Wrote {self._count} records to {self._output}, of which {writer.cut} are cut off at "
            f"{self._config.data.max_length} tokens.",
            guarantee,
            *record["notes"],
        )


class _Writer:
    """The file gets its name once it is whole."""

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._draft = path, path.with_name(f"{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file: IO[str] = self._draft.open("w", encoding="utf-8", newline="")
        except OSError as error:
            raise JobError(f"cannot write {path}: {error.strerror}") from None
        self._table: Any = None
        self._bar, self.cut = tqdm(total=count, unit=" records", mininterval=1), 0

    def write(self, rows: list[tuple[dict[str, Any], bool]]) -> None:
        for row, ended in rows:
            self.cut += not ended
            if self._path.suffix.lower() == ".jsonl":
                self._file.write(_as_json(row) + "\n")
                continue
            if self._table is None:
                self._table = csv.DictWriter(self._file, row)
                self._table.writeheader()
            self._table.writerow(
                {k: v if isinstance(v, str) else _as_json(v) for k, v in row.items()}
            )
        self._bar.update(len(rows))

    def finish(self) -> None:
        self._bar.close()
        self._file.close()
        sync(self._draft)
        self._draft.replace(self._path)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
