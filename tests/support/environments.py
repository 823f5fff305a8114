"""Clean Python environments, and the images' install steps replayed in them without Docker."""

import json
import os
import re
import shutil
import subprocess
import sys

from tests.support.processes import ROOT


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


def install_image(environment, image):
    """The image's entry point and default arguments."""
    context = environment.folder / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    dockerfile = (ROOT / f"deploy/{image}.Dockerfile").read_text().replace("\\\n", "")
    # A second stage needs another image.
    dockerfile = "".join(re.split(r"^FROM ", dockerfile, flags=re.M)[:2])
    assert re.search(r"^USER [1-9]", dockerfile, re.M)
    for step in re.findall(r"^RUN .*?(pip install .*)$", dockerfile, re.M):
        environment.run(step.replace("/src", str(context)))
    shutil.rmtree(context)
    (program,), arguments = map(
        json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.*)$", dockerfile, re.M)
    )
    return environment.bin / program, arguments
