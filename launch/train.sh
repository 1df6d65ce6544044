#!/usr/bin/env bash
# Usage: launch/train.sh [CONFIG] [KEY=VALUE ...]
# Trains under torchrun: one rank per GPU, else two CPU ranks. CONFIG defaults to quickstart.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
exec "$python" -m fsdp_dp train "$@"
