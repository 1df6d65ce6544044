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


_EXPLAINED = (JobError, UnsupportedModelError, CheckpointError)
_CONTROLS = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COMMUNICATION = re.compile(r"gloo/transport|NCCL|Dist\w+Error")
_NCCL_OWN_FAULT = re.compile(r"nccl(UnhandledCuda|System|Internal)Error|ncclInvalid")


def printable(text: str) -> str:
    """Return `text` with the characters escaped that would steer a terminal. Line ends stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def is_lost_contact(error: Exception) -> bool:
    """Tell whether `error` may be only the echo of a failure on another rank or of the network."""
    if isinstance(error, _EXPLAINED) or _NCCL_OWN_FAULT.search(str(error)):
        return False
    return bool(_COMMUNICATION.search(f"{type(error).__name__} {first_line(error)}"))


def sentence(error: Exception) -> str:
    return printable(_describe(error))


def _describe(error: Exception) -> str:
    if os.environ.get("FSDP_DP_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    if isinstance(error, _EXPLAINED):
        return str(error)
    where = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    line, nccl = first_line(error), _nccl_cause(error)
    if is_lost_contact(error):
        cause = nccl or re.sub(r"^\[.*?\] *", "", line).partition(". ")[0]
        return (
            f"contact with another rank was lost{where} ({cause}); see to its node and the "
            "network, or raise FSDP_DP_TIMEOUT if it is only slow"
        )
    if nccl:
        return f"NCCL failed{where} ({nccl}); NCCL_DEBUG=INFO shows more"
    if type(error).__name__ == "OutOfMemoryError":
        return f"memory ran out{where} ({line}); lower train.max_physical_batch_size"
    return f"{type(error).__name__}{where}: {line} (FSDP_DP_TRACEBACK=1 shows where)"


def _nccl_cause(error: Exception) -> str:
    """Return NCCL's own words, if any. torch puts them last, and a line of its source first."""
    text = str(error).partition("Exception raised from")[0]  # a C++ traceback may follow
    before, _, last_error = text.partition("Last error:")
    if (kind := re.search(r"^(nccl\w+): *(.*)", before, re.MULTILINE)) is None:
        return ""
    return f"{kind[1]}: {' '.join(last_error.split()) or kind[2].strip()}"
