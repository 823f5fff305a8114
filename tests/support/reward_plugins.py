"""Reward functions for the verifier's tests."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path


def as_told(prompt, completions, data):
    print("a plugin's output must not reach the service's pipe")
    if data == "raise":
        raise KeyError("a fault in the plugin")
    if data == "exit":
        os._exit(3)
    return [float("nan")] if data == "nan" else data


async def lengths(prompt, completions, data):
    await asyncio.sleep(0)
    return [len(completion) - len(prompt) for completion in completions]


def hang(prompt, completions, data):
    """Starts a child too, and names both processes by files in the folder `data`."""
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"])
    for name in (f"child-{child.pid}", f"worker-{os.getpid()}"):
        Path(data, name).touch()
    time.sleep(300)
