"""What the commands print."""

import os
import sys

from fsdp_dp.job.errors import printable


def say(*lines: str) -> None:
    """Print each line at once, with its control characters escaped.

    Once the reader has gone, as `head` does, the output is discarded and the command goes on. So a
    run keeps the ε that it has spent, and the exit status still tells the result.
    """
    try:
        print(*map(printable, lines), sep="\n", flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())
