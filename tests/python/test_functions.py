"""Functions of a real script, as a real worker gets them, and their fingerprints."""

import json
import os
import subprocess
import sys

import pytest

from vigor_rl._loading import PRIVATE_FOLDER

HELPER = """
import socket
import deeper
CONNECTION = socket.socket()
TARGET = 1
def score():
    return TARGET + deeper.bonus()
"""
# Imported by the script, and itself the caller, so a worker that imported it would call again.
CALLER = """
import sys
assert "train" in sys.argv, "run twice"
def here(prompt, completions, data):
    return [7]
sys.modules["__main__"].go(here)
"""
SCRIPT = """
from __future__ import annotations
import abc, dataclasses, enum, functools, json, logging, pathlib, random, re, sys, threading
import typing
from random import random as draw
from typing import Literal
import numpy, pydantic
import helper
from vigor_rl._training import prepare

assert "train" in sys.argv, "run twice"
helper.TARGET = 10
WORDS, PATTERN, LOCK = {"a", "b", "c", "d", "e"}, re.compile("a+"), threading.Lock()
LIMIT, CHANCE, LOG, TABLE = 3, random.Random(), logging.getLogger("x"), numpy.arange(4)
cart, upper = [], object().__hash__()

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def with_globals(prompt, completions, data):
    with LOCK:
        LOG.debug("%s %s", CHANCE.random(), prompt.upper())
        return [fibonacci(6) + LIMIT + len(WORDS) + TABLE[1] + bool(PATTERN.match("a"))]

def scaled(prompt, completions, data, factor):
    return [factor * ("x" in {"x", "y", "z"})]

async def waits(prompt, completions, data, token_counts):
    return token_counts

class Level(enum.Enum):
    HIGH = 4

class Shape(pydantic.BaseModel):
    size: int = 2

class Pair(typing.NamedTuple):
    left: int

class Scorer(abc.ABC):
    @property
    def one(self):
        return 1

@dataclasses.dataclass
class Weighted(Scorer):
    weight: int
    seen: list = dataclasses.field(default_factory=list)
    def __call__(self, prompt, completions, data):
        return [self.weight * Level.HIGH.value * Shape().size * super().one * Pair(1).left]

def closure(n):
    return lambda prompt, completions, data: [n]

def put(item: Literal["apple", "pear"], shop: str) -> str:
    "Adds to the cart."
    cart.append(item)
    return shop

def count(episode: Episode) -> int:
    return len(cart)

def go(here):
    rewards = {
        "globals": with_globals, "partial": functools.partial(scaled, factor=2), "async": waits,
        "object": Weighted(5), "closure": closure(6), "module": lambda p, c, d: [helper.score()],
        "caller": here, "random": lambda p, c, d: [draw()], "raises": lambda p, c, d: [1 / 0],
    }
    config = {"model": "a/b", "data": "t", "strategy": "uniform", "run.dir": "run"}
    tools = [functools.partial(put, shop="mine"), count]
    config = prepare(config, rewards, tools, pathlib.Path("private"))
    print(json.dumps([config.reward_functions, config.agent.tools]))

import caller
"""
WORKER = """
import asyncio, json, sys
from vigor_agents.loops.tools import Tool
from vigor_service.user_code import load_named, users_traceback
from vigor_verifier.workers.plugins import Plugin

rewards, tools = json.loads(sys.argv[1])
results, job = {}, {"prompt": "", "completions": [""], "data": {}, "token_counts": [9]}
for reference in rewards:
    plugin = Plugin(load_named(reference))
    try:
        value = plugin.call(job)
        value = float((asyncio.run(value) if plugin.traits["is_async"] else value)[0])
    except Exception as error:
        value = users_traceback(error)
    results[reference.rpartition(":")[2]] = value
put, count = (Tool(load_named(reference)) for reference in tools)
results["tools"] = [put.run(None, None, '{"item": "pear"}'), count.run(None, None, "{}")]
print(json.dumps(results | {"schema": put.schema["function"]}))
"""


def python(*arguments, cwd, **variables):
    done = subprocess.run(
        [sys.executable, "-B", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def send(folder, script=SCRIPT, bonus=1, hash_seed="1"):
    """Returns the references, and each function's file, which holds its fingerprint."""
    for name in ("code", "private"):
        (folder / name).mkdir()
    deeper = f"def bonus(): return {bonus}"
    for name, text in {
        "script": script,
        "helper": HELPER,
        "caller": CALLER,
        "deeper": deeper,
    }.items():
        (folder / f"code/{name}.py").write_text(text)
    references = python("code/script.py", "train", cwd=folder, PYTHONHASHSEED=hash_seed)
    files = folder.glob("run/functions/*.py")
    return references, {file.stem.split("_")[-1]: file.read_text() for file in files}


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sent")
    return folder, *send(folder)


def test_every_kind_of_function_works_in_a_worker(sent):
    folder, references, _ = sent
    (folder / "code/script.py").unlink()  # As a notebook's cell has no file.
    private = {PRIVATE_FOLDER: str(folder / "private")}
    first, second = (json.loads(python("-c", WORKER, references, cwd="/", **private)) for _ in "12")
    assert first.pop("random") != second["random"]
    assert "[1 / 0]" in first.pop("raises")
    item = {"enum": ["apple", "pear"], "type": "string"}
    parameters = {"properties": {"item": item}, "required": ["item"], "type": "object"}
    assert first == {
        "globals": 18,
        "partial": 2,
        "async": 9,
        "object": 40,
        "closure": 6,
        "module": 11,
        "caller": 7,
        "tools": ["mine", "1"],
        "schema": {"name": "put", "description": "Adds to the cart.", "parameters": parameters},
    }


def test_a_fingerprint_is_the_same_in_another_process_and_on_other_lines(sent, tmp_path):
    moved = SCRIPT.replace("\ndef ", "\n# A comment.\ndef ")
    assert send(tmp_path, moved, hash_seed="2")[1] == sent[2]


def test_a_fingerprint_changes_with_whatever_the_function_uses(sent, tmp_path):
    edits = {"n - 2": "n - 3", "factor=2": "factor=3", "size: int = 2": "size: int = 3"}
    edits |= {"closure(6)": "closure(7)", "Adds to": "Puts in"}
    script = SCRIPT
    for old, new in edits.items():
        script = script.replace(old, new)
    _, files = send(tmp_path, script, bonus=2)
    changed = {name for name in files if files[name] != sent[2][name]}
    assert changed == {"globals", "partial", "object", "closure", "put", "module"}
