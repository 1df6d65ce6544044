"""The `fsdp-dp` command. It imports what a command needs only once that is chosen."""

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdp_dp.check import in_bytes
from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, JobError, Stopped, printable, sentence


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal cannot show ε
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse takes no override after an option
    if rest and (not hasattr(arguments, "overrides") or any(r.startswith("-") for r in rest)):
        parser.error(printable(f"unrecognized arguments: {' '.join(rest)}"))
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    try:
        return arguments.carry_out(arguments, argv) or 0
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("LOCAL_RANK", "0") == "0" or REPORTED_BY_LAUNCHER in os.environ:
            print(f"fsdp-dp: {sentence(error)}", file=sys.stderr)
        else:  # every rank has met the same mistake, and torchrun ends all when one has ended
            time.sleep(3)
        return 2


def _config(arguments: argparse.Namespace) -> tuple[Any, list[str]]:
    """Return the config, and the arguments that give it."""
    from fsdp_dp.job.config import load_config

    given = [arguments.config, *arguments.overrides]
    if "=" in given[0] and not Path(given[0]).is_file():
        given.insert(0, "quickstart")
    if getattr(arguments, "records", None) is not None:  # the data are not read
        given.insert(1, "data.path=-")
    return load_config(given[0], given[1:]), given


def _refuse_windows(command: str) -> None:
    if sys.platform == "win32":
        raise JobError(
            f"{command} needs POSIX signals, file locks and, on GPUs, NCCL, which Windows lacks; "
            "run it under WSL 2, or use PrivacyEngine in a script of your own"
        )


def _train(arguments: argparse.Namespace, _: Sequence[str]) -> None:
    _refuse_windows("train")
    config, given = _config(arguments)
    name = Path(given[0]).stem
    if "LOCAL_RANK" in os.environ:
        if config.checkpoint.every and config.output_dir is None:
            raise JobError("set output_dir, so that a restarted job finds its checkpoint")
        from fsdp_dp.job.rank import run_on_rank
        from fsdp_dp.job.train import train

        run_on_rank(lambda device: train(config, name, device))
    from fsdp_dp.job.data.records import Records
    from fsdp_dp.job.launcher import Cluster, launch, rank_count
    from fsdp_dp.job.output import OutputDir, choose_folder

    folder, records = choose_folder(config, name), Records(config)  # sooner than the ranks can
    records.require_a_batch()
    OutputDir(folder, records.config, records.digest).check()
    del records
    cluster = Cluster(*(getattr(arguments, name) for name in Cluster._fields))
    ranks = rank_count(config.nproc)
    config.parallel.shard_count(ranks * cluster.nodes, ranks)
    launch(config.nproc, ["train", *given, f"output_dir={folder}"], cluster)


def _data(arguments: argparse.Namespace, _: Sequence[str]) -> None:
    from fsdp_dp.job.data.show import show

    show(_config(arguments)[0], arguments.show)


def _plan(arguments: argparse.Namespace, _: Sequence[str]) -> None:
    if arguments.nodes < 1:
        raise JobError(f"--nodes must be 1 or more, got {arguments.nodes}")
    try:
        capacity = arguments.device_memory and in_bytes("--device-memory", arguments.device_memory)
    except ValueError as error:
        raise JobError(str(error)) from None
    config = _config(arguments)[0]
    from fsdp_dp.job.plan import print_plan

    print_plan(config, arguments.records, arguments.nodes, capacity)


def _audit(arguments: argparse.Namespace, argv: Sequence[str]) -> None:
    from fsdp_dp.job.config import from_flags
    from fsdp_dp.job.schema import AuditSettings

    _refuse_windows("audit")
    settings = from_flags(AuditSettings, vars(arguments))
    if "LOCAL_RANK" in os.environ:
        from fsdp_dp.job.audit import report_audit
        from fsdp_dp.job.rank import run_on_rank

        run_on_rank(lambda device: report_audit(settings, device))
    from fsdp_dp.job.launcher import Cluster, launch

    launch(settings.nproc, argv, Cluster())


def _generate(arguments: argparse.Namespace, argv: Sequence[str]) -> None:
    from fsdp_dp.job.config import from_flags
    from fsdp_dp.job.launcher import Cluster, launch
    from fsdp_dp.job.rank import run_on_rank
    from fsdp_dp.job.schema import GenerateSettings
    from fsdp_dp.job.synthesis.generate import Generation

    _refuse_windows("generate")
    generation = Generation(settings := from_flags(GenerateSettings, vars(arguments)))
    if "LOCAL_RANK" in os.environ:
        run_on_rank(generation.run)
    launch(settings.nproc, argv, Cluster())


def _epsilon(arguments: argparse.Namespace, _: Sequence[str]) -> int:
    from fsdp_dp.job.epsilon import calculate, recompute

    if arguments.record is None:
        calculate(arguments)
        return 0
    for flag in _CALCULATOR:
        if getattr(arguments, flag.replace("-", "_")) is not None:
            raise JobError(f"a privacy.json states its own steps; drop the file, or --{flag}")
    asked = arguments.delta, arguments.accountant, arguments.second_opinion
    return 0 if recompute(arguments.record, *asked) else 1


_CALCULATOR = {
    "noise-multiplier": "to find its epsilon",
    "target-epsilon": "to find its noise multiplier",
    "sample-rate": "each record's chance to be in a step",
    "batch-size": "with --data-size, in place of --sample-rate",
    "data-size": "the number of records",
    "steps": "optimizer steps",
    "epochs": "in place of --steps",
    "bands": "for correlated noise",
}

_GENERATE = {
    "output": "a .jsonl or .csv file (default: RUN/synthetic.jsonl)",
    "count": "records (default: 1000, or one for each prompt)",
    "labels": "such as a,b or a=3,b=1 (default: all, equally often)",
    "prompts": "a file of public prompts, or beginnings of texts",
    "temperature": "0 takes the likeliest token (default: 1)",
    "top-p": "the share of the probability to draw from (default: 1)",
    "batch-size": "records on a rank at once (default: 64)",
    "nproc": "ranks (default: one per GPU, else 2)",
    "seed": "makes the records repeatable; it may be published",
}

_AUDIT = {
    "nproc": "ranks (default: one per GPU, else 2)",
    "strategy": "fsdp (default), ddp or hsdp",
    "precision": "fp32 (default), bf16 and so on",
    "noise-multiplier": "default: 1.5",
    "sample-rate": "default: 0.5",
    "steps": "default: 4",
    "bands": "for correlated noise; the defaults are then the rate 1/X, 4X steps and noise 3",
    "canaries": "half of them are trained on (default: 200000)",
    "delta": "default: 0.001",
    "confidence": "default: 0.95",
    "seed": "makes the audit repeatable",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fsdp-dp", description="Differentially private training.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(carry_out=run)
        return added

    train = command("train", _train, "train a model privately, or resume its training")
    data = command("data", _data, "show what a job reads from its data")
    plan = command("plan", _plan, "show a job's noise, steps, epsilon and memory")
    plan.add_argument(
        "--device-memory", metavar="SIZE", help="such as 80GiB, for max_physical_batch_size=auto"
    )
    for job in (train, data, plan):
        job.add_argument(
            "config",
            metavar="CONFIG",
            nargs="?",
            default="quickstart",
            help="a YAML file, or the name of one in configs/ (default: quickstart)",
        )
        job.add_argument(
            "overrides", metavar="KEY=VALUE", nargs="*", help="such as train.steps=50 or nproc=4"
        )
    data.add_argument("--show", type=int, default=3, metavar="N", help="records (default: 3)")
    plan.add_argument("--records", type=int, metavar="N", help="plan for so many, and read no data")
    for job in (train, plan):
        job.add_argument("--nodes", type=int, default=1, metavar="N", help="of nproc ranks each")
    train.add_argument("--host", metavar="HOST[:PORT]", help="the first node, where all meet")
    train.add_argument("--address", help="this node's, if others cannot reach it by its name")
    train.add_argument("--job", default="fsdp-dp", metavar="NAME", help="sets it apart at HOST")
    train.add_argument("--restarts", type=int, default=0, metavar="N", help="after a failure")
    generate = command("generate", _generate, "write synthetic records from a run's model")
    generate.add_argument("run", metavar="RUN", help="the output_dir of a finished run")
    for flag, meaning in _GENERATE.items():
        generate.add_argument(f"--{flag}", metavar="X", help=meaning)
    epsilon = command("epsilon", _epsilon, "recompute a run's epsilon, or calculate one")
    epsilon.add_argument("record", nargs="?", type=Path, help="a privacy.json, or its folder")
    for flag, meaning in _CALCULATOR.items():
        epsilon.add_argument(f"--{flag}", type=float, metavar="X", help=meaning)
    epsilon.add_argument("--delta", type=float, metavar="X", help="default: the record's")
    epsilon.add_argument("--accountant", choices=("prv", "rdp", "gdp"), help="default: prv")
    epsilon.add_argument("--second-opinion", action="store_true", help="add Opacus' answer")
    audit = command("audit", _audit, "bound epsilon from below, by training on canaries")
    for flag, meaning in _AUDIT.items():
        audit.add_argument(f"--{flag}", metavar="X", help=meaning)
    return parser
