"""Reward functions for the verifier's tests."""

import asyncio
import os
import re
import signal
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


def fragile(prompt, completions, data):
    """Scores 1, and does what a completion names. With `data`, it does that on every one."""
    return [_obey(data or completion) for completion in completions]


def _obey(order):
    if order == "raise":
        raise LookupError("a fault in the plugin")
    if order == "quit":
        sys.exit("giving up")
    if order == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if order == "hang":
        re.fullmatch("(a+)+", "a" * 99 + "b")  # It holds the interpreter's lock.
    return {"score": "high"} if order == "dict" else 1


async def async_fragile(prompt, completions, data):
    if "wait" in completions:
        await asyncio.sleep(300)
    return fragile(prompt, completions, data)


async def meeting(prompt, completions, data):
    """Scores only once `data["calls"]` calls are running at once, in whichever processes."""
    folder = Path(data["folder"])
    (folder / completions[0]).touch()
    while len(list(folder.iterdir())) < data["calls"]:
        await asyncio.sleep(0.2)
    return [1]


def endings(prompt, completions, data, token_counts, *, finish_reasons):
    pairs = zip(token_counts, finish_reasons, strict=True)
    return [{"tokens": count, "cut_off": reason == "length"} for count, reason in pairs]
