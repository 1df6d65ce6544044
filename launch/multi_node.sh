#!/usr/bin/env bash
# Usage: launch/multi_node.sh NODES HOST[:PORT] CONFIG [KEY=VALUE ...] [OPTIONS]
# Run it on each of the NODES machines. They meet at HOST, the first, by torchrun's rendezvous.
# `fsdp-dp train --help` lists the options.
set -euo pipefail
if [[ $# -lt 3 ]]; then
  echo "usage: $0 NODES HOST[:PORT] CONFIG [KEY=VALUE ...] [OPTIONS]" >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
exec "$python" -m fsdp_dp train "${@:3}" --nodes="$1" --host="$2"
