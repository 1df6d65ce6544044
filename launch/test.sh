#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGUMENTS]
# Runs the tests in parallel, on CUDA and NCCL where those exist. `-m slow` runs the slow ones.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" --for-tests
cd "$root"
exec "$python" -m pytest --numprocesses=auto --maxprocesses=4 "$@"
