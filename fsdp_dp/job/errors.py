"""What ends a command, and the one sentence that tells of it."""

import os
import re
import traceback

from fsdp_dp.errors import CheckpointError, UnsupportedModelError

REPORTED_BY_LAUNCHER = "FSDP_DP_FAILURE"  # in the ranks' environment: a file for their failure


class JobError(Exception):
    """The config, a file or the environment keeps the job from running."""


class Stopped(Exception):
    """A signal asked the job to stop."""

    def __init__(self, signal: int) -> None:
        self.status = 128 + signal


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def sentence(error: Exception) -> str:
    if os.environ.get("FSDP_DP_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    if isinstance(error, JobError | UnsupportedModelError | CheckpointError):
        return str(error)
    where = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    line = first_line(error)
    if re.search(r"gloo/transport|NCCL|Dist\w+Error", f"{type(error).__name__} {line}"):
        cause = re.sub(r"^\[.*?\] *", "", line).partition(". ")[0]
        return (
            f"contact with another rank was lost{where} ({cause}); see to its node and the "
            "network, or raise FSDP_DP_TIMEOUT if it is only slow"
        )
    return f"{type(error).__name__}{where}: {line} (FSDP_DP_TRACEBACK=1 shows where)"
