#!/usr/bin/env bash
# Tests the adapters against real verl and SkyRL, and against slime if VIGOR_TEST_SLIME names a
# checkout, and the agents service against a real OpenEnv server. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
packages=$PWD/.cache/stacks

# Without their dependencies, which include GPU builds of torch. .venv has the rest.
wanted=$({ .venv/bin/python --version; cat tests/stacks/requirements.txt; } | sha256sum)
if [ "$(cat "$packages/stamp" 2>/dev/null)" != "$wanted" ]; then
    rm -rf "$packages"
    .venv/bin/pip install --quiet --no-deps --no-compile --target "$packages" \
        --requirement tests/stacks/requirements.txt
    # verl's and TransferQueue's wheels each bring a `tests`, which would hide ours.
    rm -rf "$packages/tests"
    echo "$wanted" > "$packages/stamp"
fi
# OpenEnv's server runs in a process of its own, and needs FastMCP but not its web interface.
if [ ! -d .cache/openenv/openenv ]; then
    .venv/bin/pip install --quiet --no-compile --upgrade --target .cache/openenv 'fastmcp>=3,<4'
    .venv/bin/pip install --quiet --no-compile --no-deps --target .cache/openenv openenv==0.10.0
fi
export PYTHONPATH=$PWD:$packages RAY_USAGE_STATS_ENABLED=0 HF_HUB_OFFLINE=1

# Ray probes for the host's address and listens on it, so the network has nothing but loopback.
exec tests/support/on_loopback.sh .venv/bin/pytest -q -rs tests/stacks "$@"
