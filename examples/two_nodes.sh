#!/bin/bash
# Runs train_distributed.py as two nodes on one Linux machine. Each node has its own network
# namespace, and a virtual cable joins them. It needs `ip` and `unshare`, and either root or
# unprivileged user namespaces. The machine's own network is not touched.
#
#   examples/two_nodes.sh [ddp | fsdp | tensor ...]
set -euo pipefail

# node RANK INTERFACE ARGUMENTS...
node() {
  ip link set lo up
  ip address add "10.0.0.$(($1 + 1))/24" dev "$2"
  ip link set "$2" up
  GLOO_SOCKET_IFNAME=$2 exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes 2 --node-rank "$1" --nproc-per-node 1 --master-addr 10.0.0.1 --master-port 29500 \
    "$(dirname "$0")/train_distributed.py" "${@:3}"
}

case "${1:-}" in
  --first-node)
    ip link add cable0 type veth peer name cable1
    unshare --net "$0" --second-node "${@:2}" &
    second=$!
    trap 'kill $second 2>/dev/null || true' EXIT
    until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
    ip link set cable1 netns $second
    (node 0 cable0 "${@:2}")
    wait $second
    ;;
  --second-node)
    until ip link show cable1 >/dev/null 2>&1; do sleep 0.1; done
    node 1 cable1 "${@:2}"
    ;;
  *)
    # The two nodes share this machine's cores.
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((($(nproc) + 1) / 2))}
    [ "$(id -u)" = 0 ] || as_root=--map-root-user
    exec unshare ${as_root:-} --net "$0" --first-node "$@"
    ;;
esac
