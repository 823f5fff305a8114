"""`gym:NAME`: rows that reasoning-gym generates.

A resumed run must get the same rows. Some generators depend on the order of a set or on the global
random state, so they run in a child process in which both are fixed.
"""

import difflib
import json
import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

from vigor_proto.errors import first_line
from vigor_proto.gym import NOT_INSTALLED, why_refused

DEFAULT_SIZE = 2000
_START_S, _ROW_S = 600, 120
_CHILD = f"from {__name__} import write_rows; write_rows()"


def gym_rows(name: str, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Raises `ValueError` with the cause."""
    if refusal := why_refused(name):
        raise ValueError(refusal)
    if not find_spec("reasoning_gym"):
        raise ValueError(NOT_INSTALLED)
    request = json.dumps([name, {"seed": 0, "size": DEFAULT_SIZE, **settings}], default=str)
    env = {**os.environ, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", _CHILD, request]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        try:
            for row in map(json.loads, child.stdout):
                if isinstance(row, str):
                    raise ValueError(row)
                yield row
            status = child.wait()
        finally:
            child.kill()
    if status == -signal.SIGALRM:
        raise ValueError(f"a problem took over {_ROW_S} s to generate; make it easier")
    if status:
        raise ValueError(f"its generator exited with status {status}")


def write_rows() -> None:
    """Writes each row as a line of JSON, or a fault as a string. It ends if the reader has."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.alarm(_START_S)
    with os.fdopen(os.dup(1), "w") as rows:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Some generators print their progress.
        try:
            for row in generate(*json.loads(sys.argv[1])):
                signal.alarm(0)  # The reader may be slow.
                print(json.dumps(row, default=str), file=rows, flush=True)
                signal.alarm(_ROW_S)
        except Exception as error:  # The library reports bad settings with several types.
            print(json.dumps(first_line(error)), file=rows)


def generate(name: str, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name not in DATASETS:
        close = difflib.get_close_matches(name, DATASETS, n=3)
        hint = f"did you mean {' or '.join(close)}?" if close else "see that library's gallery"
        raise ValueError(f"reasoning-gym has no dataset {name!r}; {hint}")
    known = [field.name for field in fields(DATASETS[name][1])]
    if unknown := settings.keys() - known:
        raise ValueError(f"gym has no setting {min(unknown)!r}; there are {', '.join(known)}")
    random.seed(settings["seed"])
    dataset = create_dataset(name, **settings)
    for index in range(len(dataset)):
        random.seed(settings["seed"] + index)
        yield dataset[index]
