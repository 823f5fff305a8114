"""Runs every benchmark in turn, each in a process of its own: `make bench`."""

import pkgutil
import subprocess
import sys
from pathlib import Path

names = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.name[0] != "_"]
failed = []
for name in names:
    print(f"\n== python -m benchmarks.{name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], timeout=4 * 3600).returncode:
        failed.append(name)
sys.exit(f"did not finish: {', '.join(failed)}" if failed else 0)
