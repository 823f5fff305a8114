"""`vigor init [FOLDER]`: the files of an example that trains as it is."""

import argparse
import itertools
import json
import random
import shlex
from pathlib import Path

from vigor_proto import VigorError

_CONFIG = """\
# Teaches a small model two-digit sums, on a CPU. Change the model and the data to make it yours.

[run]
dir = "runs/first"        # metrics, checkpoints, the trained model and report.html
steps = 4

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[data]
train = "train.jsonl"     # JSON Lines, JSON, CSV, Parquet, or "hf:NAME:SPLIT"
eval = "eval.jsonl"

[batch]
prompts = 32

[strategy]
name = "vigor"            # groups of 2, 4 or 6; "uniform" gives every prompt the same
rounds = 3
growth = 1
score = "variance_then_difficulty"

[advantage]
name = "likelihood"       # reinforces every reward above 0; with partial credit, use "grpo"

[replay]
updates = 3               # further updates on past batches, after each fresh one

[sampling]
max_tokens = 5
stop = ["\\n"]             # an answer that is cut off at max_tokens earns nothing

[optimizer]
lr = 1e-5

# [rewards.closeness]      # a part of your own, added to the reward; see docs/rewards.md
# function = "reward.py:closeness"
# weight = 0.1
"""
_REWARD = '''\
"""A reward function of your own. `data` is the prompt's row of the dataset."""

import re


def closeness(prompt, completions, data):
    """1 for the right number, and less the further away the first number is."""
    numbers = [re.search(r"\\d{1,9}", completion) for completion in completions]
    return [1 / (1 + abs(int(n[0]) - int(data["answer"]))) if n else 0.0 for n in numbers]
'''
_AGENT_CONFIG = """\
# Teaches a small model a guessing game, on a CPU. Change the model and the game to make it yours.

[run]
dir = "runs/game"         # metrics, checkpoints, the trained model and report.html
steps = 6

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[agent]
environment = "game.py:Game"    # or a function, tools or a command; see docs/agents.md
max_turns = 2
side_effects = false

[data]
train = "seeds:1000"      # no dataset: the game is made from a seed. A file's rows arrive as `data`
eval = "seeds:50"
# Without examples, so small a model would hardly ever win, and would have nothing to learn from.
system_prompt = '''
User: Name a color.
Assistant: Blue
User: Name the color of a rose.
Assistant: Red
User: Name a color.
Assistant: Green'''

[batch]
prompts = 8

[strategy]
name = "uniform"
rollouts = 6

[sampling]
max_tokens = 1            # for each turn

[optimizer]
lr = 2e-5
"""
_GAME = '''\
"""Guess the color, in two tries. A miss earns a clue. Each episode gets a `Game` of its own."""

import random

THINGS = {
    "red": ["blood", "a tomato", "a strawberry"],
    "green": ["grass", "a leaf", "a frog"],
    "blue": ["the sky", "the sea", "a sapphire"],
    "yellow": ["a banana", "a lemon", "the sun"],
    "white": ["snow", "milk", "a cloud"],
    "black": ["coal", "a crow", "the night"],
}


class Game:
    def reset(self, seed, data):
        """Returns what the model sees first. The episodes of a group share their seed."""
        chance = random.Random(seed)
        self.color = chance.choice(list(THINGS))
        self.clue = chance.choice(THINGS[self.color])
        self.tries_left = 2
        return "Name a color."

    def step(self, reply):
        """Returns what the model sees next, a reward, and whether the game is over."""
        self.tries_left -= 1
        if reply.strip().lower() == self.color:
            return "Yes.", 1.0, True
        return f"No. Name the color of {self.clue}.", 0.0, self.tries_left == 0
'''


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    parser.add_argument("--agent", action="store_true", help="a game of several turns, not sums")


def run(args: argparse.Namespace) -> None:
    files = {"train.toml": _AGENT_CONFIG, "game.py": _GAME} if args.agent else _files_for_sums()
    if taken := [name for name in files if (args.folder / name).exists()]:
        raise VigorError(f"{args.folder / taken[0]} already exists; name another folder")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (args.folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise VigorError(f"cannot write to {args.folder}: {error.strerror}") from None
    move = "" if args.folder == Path() else f"cd {shlex.quote(str(args.folder))} && "
    print(f"Wrote {', '.join(files)}. To train:\n\n  {move}vigor train train.toml")


def _files_for_sums() -> dict[str, str]:
    sums = random.Random(0).sample(list(itertools.combinations(range(10, 50), 2)), 500)
    return {
        "train.toml": _CONFIG,
        "train.jsonl": _rows(sums[:400]),
        "eval.jsonl": _rows(sums[400:]),
        "reward.py": _REWARD,
    }


def _rows(sums: list[tuple[int, int]]) -> str:
    rows = ({"prompt": f"Calculate: {a} + {b}\nResult:", "answer": str(a + b)} for a, b in sums)
    return "".join(json.dumps(row) + "\n" for row in rows)
