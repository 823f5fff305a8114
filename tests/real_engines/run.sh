#!/usr/bin/env bash
# Tests against real vLLM and SGLang. Arguments go to pytest.
# SGLang opens a port on every interface whatever it is told, and both servers probe for the
# host's address. So they run in a network namespace that has nothing but loopback.
set -euo pipefail
cd "$(dirname "$0")/../.."

tests/real_engines/install.sh

exec tests/support/on_loopback.sh .venv/bin/pytest tests/real_engines --durations=5 "$@"
