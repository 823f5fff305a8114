#!/usr/bin/env bash
# Makes sure that the tests find a real redis-server: on PATH, or in .cache/redis.
set -euo pipefail
cd "$(dirname "$0")/../.."

found() { command -v redis-server >/dev/null || [ -x .cache/redis/bin/redis-server ]; }
found && exit 0

echo "Installing redis-server for the tests."
for conda in micromamba mamba conda; do
    if command -v $conda >/dev/null; then
        $conda create --yes --quiet --prefix "$PWD/.cache/redis" \
            --override-channels --channel conda-forge redis-server >/dev/null || true
        found && exit 0
    fi
done
if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
    apt-get update -qq && apt-get install -y -qq redis-server >/dev/null
elif command -v brew >/dev/null; then
    brew install redis
fi
found || { echo "Install redis-server (such as: sudo apt-get install redis-server), and run this again." >&2; exit 1; }
