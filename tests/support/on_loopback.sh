#!/usr/bin/env bash
# Runs a command in namespaces of its own, with a network that has nothing but loopback.
# Its /dev/shm ends with it, since a killed engine leaves files there.
set -euo pipefail

command -v ip >/dev/null || { apt-get update -qq && apt-get install -y -qq iproute2 >/dev/null; }
as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)
exec unshare --net --mount "${as_root[@]}" -- \
    sh -c 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh "$@"
