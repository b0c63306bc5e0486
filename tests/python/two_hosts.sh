#!/bin/sh
# Trains Llama as two processes in two network namespaces that a veth pair joins. Needs root and iproute2.
set -eu
cd "$(dirname "$0")"
name=plait$$
trap 'ip netns delete "$name-0"; ip netns delete "$name-1"' EXIT
ip netns add "$name-0"
ip netns add "$name-1"
ip link add wire netns "$name-0" type veth peer name wire netns "$name-1"
for rank in 0 1; do
  ip -n "$name-$rank" address add "192.0.2.$((rank + 1))/24" dev wire
  ip -n "$name-$rank" link set wire up
  ip -n "$name-$rank" link set lo up
done
host() {
  ip netns exec "$name-$1" env GLOO_SOCKET_IFNAME=wire timeout 600 ../../.venv/bin/torchrun --nnodes 2 --node-rank "$1" \
    --master-addr 192.0.2.1 --master-port 29500 job.py test_processes train_llama 2
}
host 1 &
host 0
wait $!
echo "Both hosts have plain PyTorch's losses and weights."
