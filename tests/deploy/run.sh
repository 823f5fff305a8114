#!/usr/bin/env bash
# Installs the real tools, and tests the deployment files with them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/.cache/deploy-tools

if [ ! -x "$tools/bin/helm" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) \
        || { echo "These tests install their tools with micromamba, mamba or conda." >&2; exit 1; }
    "$conda" create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
        docker-compose kubernetes-helm kubernetes-server kubernetes-client etcd prometheus
fi
export PATH=$PWD/.venv/bin:$PATH:$tools/bin:$PWD/.cache/redis/bin
export VIGOR_TEST_TOOLS=$tools/bin

# conda-forge's Prometheus has no promtool. Debian's is unpacked, so that no service starts.
if ! command -v promtool >/dev/null; then
    download=$(mktemp -d)
    [ "$(id -u)" != 0 ] || apt-get update -qq
    (cd "$download" && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; })
    dpkg --extract "$download"/*.deb "$download/files"
    cp "$download/files/usr/bin/promtool" "$tools/bin/"
    rm -r "$download"
fi
tests/support/find_redis.sh
tests/real_engines/install.sh

# The services use the very ports, names and paths of the deployment files. So they run with a
# network of their own, which has only loopback, and with their own /srv and /etc/hosts.
exec tests/support/on_loopback.sh bash -euc '
    mount -t tmpfs tmpfs /srv
    echo "127.0.0.1 localhost $(hostname)" > /srv/hosts
    mount --bind /srv/hosts /etc/hosts
    exec pytest -q tests/deploy "$@"
' - "$@"
