#!/usr/bin/env bash
# Usage, in the project's folder:
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh CONFIG output_dir=FOLDER [KEY=VALUE ...]
# The project, the data and FOLDER must be on a file system that the nodes share.
#SBATCH --job-name=fsdp-dp
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=TERM@120
set -euo pipefail
# Slurm runs a copy of this script, so its own path does not lead to the project.
launch=${FSDP_DP_ROOT:-${SLURM_SUBMIT_DIR:?start this script with sbatch}}/launch
source "$launch/setup.sh"  # installs once, before the nodes could race to
export FSDP_DP_PYTHON=$python
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}  # to save in
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --kill-on-bad-exit=1 "$launch/multi_node.sh" "$SLURM_JOB_NUM_NODES" \
  "$first:$((20000 + SLURM_JOB_ID % 10000))" "$@" --job="$SLURM_JOB_ID"
