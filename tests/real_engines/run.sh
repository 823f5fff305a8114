#!/usr/bin/env bash
# Tests against real vLLM and SGLang. Arguments go to pytest.
# SGLang opens a port on every interface whatever it is told, and both servers probe for the
# host's address. So they run in a network namespace that has nothing but loopback.
set -euo pipefail
cd "$(dirname "$0")/../.."

tests/real_engines/install.sh

as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)
exec unshare --net "${as_root[@]}" -- sh -c 'ip link set lo up && exec "$@"' sh \
    .venv/bin/pytest tests/real_engines --durations=5 "$@"
