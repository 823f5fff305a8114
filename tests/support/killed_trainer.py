"""Trains in one forked child after another, each of which gets SIGKILL, until one finishes.

A child is killed at its Nth touch of a file or socket, which unlike a timer does not depend on
the machine's speed. Forking saves each the seconds that importing torch takes.
"""

import json
import os
import random
import signal
import sys

import transformers.models.llama.modeling_llama  # noqa: F401

from vigor_trainer.config import load_config
from vigor_trainer.loop.start import train
from vigor_trainer.store.folder import RunFolder

# The narrowest windows, which chance alone would seldom hit: an event, and part of its path.
WRITING_A_CHECKPOINT = ("open", ".step-000002.partial/.state.json")
REMOVING_A_CHECKPOINT = ("os.rmdir", ".removed")
WRITING_THE_MODEL = ("open", ".model.partial/tokenizer")
EVENTS = ("open", "os.rename", "os.rmdir", "os.truncate", "socket.connect")


def die_at(folder, countdown, aim):
    def hook(event, arguments):
        nonlocal countdown
        place = str(arguments[0]) if event in EVENTS else ""
        if place.startswith(str(folder)) or event == "socket.connect":
            countdown -= 1
            if countdown == 0 or (aim and event == aim[0] and aim[1] in place):
                os.write(1, json.dumps([event, place]).encode() + b"\n")
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main():
    config = load_config(sys.argv[1], sys.argv[2:])
    chance = random.Random(0)
    plans = [(0, WRITING_A_CHECKPOINT)]
    for aim in (REMOVING_A_CHECKPOINT, WRITING_THE_MODEL):
        plans += [(chance.randint(1, 80), None) for _ in range(5)] + [(0, aim)]
    for countdown, aim in [*plans, (0, None)]:
        if (child := os.fork()) == 0:
            die_at(config.run.dir, countdown, aim)
            with RunFolder(config.run.dir).claimed():
                train(config, config.allocator.url)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)


main()
