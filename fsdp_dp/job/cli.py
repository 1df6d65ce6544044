"""The `fsdp-dp` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.job.config import load_config, shipped_configs
from fsdp_dp.job.errors import JobError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    source, overrides = arguments.config, arguments.overrides
    if "=" in source and not Path(source).is_file():
        source, overrides = "quickstart", [source, *overrides]
    try:
        _train(source, overrides)
    except (JobError, UnsupportedModelError) as error:
        print(f"fsdp-dp: {error}", file=sys.stderr)
        return 2
    return 0


def _train(source: str, overrides: list[str]) -> None:
    config, name = load_config(source, overrides), Path(source).stem
    if "LOCAL_RANK" in os.environ:
        from fsdp_dp.job.train import train

        train(config, name)
        return
    from fsdp_dp.job.launcher import launch
    from fsdp_dp.job.records import load_records
    from fsdp_dp.job.report import prepare_output_dir

    # What can be checked here is reported once, and not by every rank.
    load_records(config)
    if config.output_dir is not None:
        prepare_output_dir(config, name)
    launch(config, ["train", source, *overrides])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fsdp-dp", description="Differentially private training.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a language model privately on a text file"
    train = commands.add_parser("train", help=summary, description=summary)
    train.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        default="quickstart",
        help=f"a YAML file, or one of: {', '.join(shipped_configs())} (default: quickstart)",
    )
    train.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", help="such as train.steps=50 or nproc=4"
    )
    return parser
