"""Installs into clean environments, outside the checkout. `make test-install` runs these."""

import os
import shutil
import subprocess
import sys

import pytest


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.variables = {**os.environ, "PATH": f"{self.bin}:{os.environ['PATH']}"}
        # Compile what is imported, once, and not all of torch.
        self.variables |= {"PIP_NO_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True, timeout=300)

    def run(self, command):
        done = subprocess.run(
            ["bash", "-ec", command],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def has(self, package):
        return any(self.folder.glob(f"venv/lib/*/site-packages/{package}"))


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")
