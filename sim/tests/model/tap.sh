#!/bin/bash
# Joins two hosts through a forwarder on the TAP wire, then runs ping and a TCP transfer.
# Run it in a network namespace of its own. The arguments are the launcher's whole command line.
set -euo pipefail

wait_for() {
    for _ in $(seq 600); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    echo "gave up on: $*" >&2
    return 1
}

"$@" &
launcher=$!
unshare -n sleep 600 &
far_host=$!
trap 'kill $far_host $(jobs -p) 2>/dev/null || true' EXIT
far() { nsenter -n -t "$far_host" "$@"; }

wait_for ip link show right
wait_for test ! /proc/self/ns/net -ef "/proc/$far_host/ns/net"
ip link set right netns "$far_host"
ip address add 198.18.0.1/24 dev left
ip link set left up
far ip address add 198.18.0.2/24 dev right
far ip link set right up

wait_for ping -c 1 -W 1 198.18.0.2
nsenter -n -t "$far_host" iperf3 --server --one-off --bind 198.18.0.2 >/dev/null &
wait_for timeout 60 iperf3 --client 198.18.0.2 --bytes 4M
kill -INT "$launcher"
wait "$launcher"
