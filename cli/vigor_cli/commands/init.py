"""`vigor init [FOLDER]`: a config, data and a reward function that train as they are."""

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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def run(args: argparse.Namespace) -> None:
    sums = random.Random(0).sample(list(itertools.combinations(range(10, 50), 2)), 500)
    files = {
        "train.toml": _CONFIG,
        "train.jsonl": _rows(sums[:400]),
        "eval.jsonl": _rows(sums[400:]),
        "reward.py": _REWARD,
    }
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


def _rows(sums: list[tuple[int, int]]) -> str:
    rows = ({"prompt": f"Calculate: {a} + {b}\nResult:", "answer": str(a + b)} for a, b in sums)
    return "".join(json.dumps(row) + "\n" for row in rows)
