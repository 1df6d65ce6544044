#!/usr/bin/env bash
# Usage: benchmarks/slow_link.sh RATE MODULE [ARGUMENTS], as root, such as: 200mbit benchmarks.wire
# Runs a benchmark on two CPU ranks in two network namespaces, joined by a link of that rate.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../launch/setup.sh"
cd "$root"
rate=${1:?give a rate such as 200mbit}
shift
name=fsdpdp$$
trap 'ip netns del "${name}n0"; ip netns del "${name}n1"' EXIT
ip netns add "${name}n0"
ip netns add "${name}n1"
ip link add wire netns "${name}n0" type veth peer name wire netns "${name}n1"
for rank in 0 1; do
    ip -n "${name}n$rank" address add "10.77.0.$((rank + 1))/24" dev wire
    ip -n "${name}n$rank" link set lo up
    ip -n "${name}n$rank" link set wire up
    tc -n "${name}n$rank" qdisc add dev wire root tbf rate "$rate" burst 256kb latency 200ms
done
ranks=()
for rank in 0 1; do
    ip netns exec "${name}n$rank" env RANK=$rank WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 \
        GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= "$python" -m "$@" &
    ranks+=($!)
done
for process in "${ranks[@]}"; do
    wait "$process"
done
