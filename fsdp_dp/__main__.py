"""`python -m fsdp_dp`, which is also what torchrun starts on each rank."""

import sys

from fsdp_dp.job.cli import main

if __name__ == "__main__":
    sys.exit(main())
