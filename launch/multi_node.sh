#!/usr/bin/env bash
# Usage: launch/multi_node.sh NODES HOST[:PORT] CONFIG [KEY=VALUE ...]
# Run it on each of the NODES machines. HOST is the first one's address.
#
#   FSDP_DP_NPROC      ranks on each node (default: one per GPU, else 1)
#   FSDP_DP_RESTARTS   how often to restart after a failure (default: 0)
#   FSDP_DP_ADDRESS    this node's address, if the others cannot reach it by its host name
#   FSDP_DP_JOB        a name that sets this job apart from others at HOST
set -euo pipefail
if [[ $# -lt 3 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 NODES HOST[:PORT] CONFIG [KEY=VALUE ...]" >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
options=(--nnodes="$1" --rdzv-backend=c10d --rdzv-endpoint="$2" --rdzv-id="${FSDP_DP_JOB:-fsdp-dp}")
if [[ -n ${FSDP_DP_ADDRESS:-} ]]; then
  options+=(--local-addr="$FSDP_DP_ADDRESS")
  [[ $FSDP_DP_ADDRESS != "${2%:*}" ]] || options+=(--rdzv-conf=is_host=true)
fi
shift 2
ranks=${FSDP_DP_NPROC:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}
# A store that outlived a restart would still hold the addresses of the ranks before it.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec "$python" -m torch.distributed.run "${options[@]}" --nproc-per-node="$ranks" \
  --max-restarts="${FSDP_DP_RESTARTS:-0}" -m fsdp_dp train "$@"
