#!/usr/bin/env bash
# Usage: launch/gpu.sh [FOLDER]
# Runs the tests on CUDA, and then the benchmarks on all GPUs. FOLDER gets their tables and a chart.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" --for-tests
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
if ((gpus == 0)); then
  echo "torch sees no GPU; set FSDP_DP_PYTHON to an interpreter with a CUDA build of it" >&2
  exit 2
fi
out=$(realpath -m "${1:-$root/runs/gpu}")
mkdir -p "$out"
rm -f "$out/results.jsonl"
cd "$root"

failed=()
record() { # NAME COMMAND...: a failure does not cost the figures that follow
  "${@:2}" 2>&1 | tee "$out/$1.txt" || failed+=("$1")
}
on() { # RANKS BENCHMARK ARGUMENTS...
  "$python" -m torch.distributed.run --standalone --nproc-per-node "$1" -m "benchmarks.$2" "${@:3}"
}

# Ranks that outnumber the GPUs share the first.
record tests env FSDP_DP_SHARE_GPU=1 launch/test.sh
record fsdp on "$gpus" step_time --size 1b --bf16 --json "$out/results.jsonl"
record ddp on "$gpus" step_time llama long lora conv --size 1b --bf16 --strategy ddp
record trainer on "$gpus" trainer --size 1b --bf16 --json "$out/results.jsonl"
record vocabulary on 1 vocabulary --bf16 --repeats 7
record memory on "$gpus" planned_memory --size small
record overhead on 1 overhead
record checked on "$gpus" checked_steps
record scaling on "$gpus" scaling
record chart "$python" -m benchmarks.chart "$out/results.jsonl" "$out/speed.svg"

if ((${#failed[@]})); then
  echo "These failed: ${failed[*]}. Their output is in $out" >&2
  exit 1
fi
