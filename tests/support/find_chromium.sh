#!/usr/bin/env bash
# Makes sure that the report's tests find a real browser: chromium or google-chrome, on PATH.
set -euo pipefail

found() { command -v chromium chromium-browser google-chrome >/dev/null; }
found && exit 0

if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
    echo "Installing chromium for the tests."
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 chromium fonts-dejavu-core >/dev/null
fi
found || { echo "Put chromium or google-chrome on PATH (such as: sudo apt-get install chromium), and run this again." >&2; exit 1; }
