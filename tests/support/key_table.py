"""The table of our keys, TRL's and verl's in docs/from-trl-or-verl.md."""

import contextlib
import json
import re
from dataclasses import dataclass

from tests.support.processes import ROOT

UNSTATED = object()
_WORDS = {"off": None, "all": None, "never": -1}


@dataclass(frozen=True)
class KeyRow:
    ours: str
    trl: dict
    """Each key, with the default that the page gives it, or `UNSTATED`."""
    verl: dict


def key_table():
    lines = (ROOT / "docs/from-trl-or-verl.md").read_text().splitlines()
    rows = []
    for line in (line for line in lines if line.startswith("| `")):
        [ours], trl, verl = map(_keys, line.split("|")[1:4])
        rows.append(KeyRow(ours, trl, {_in_full(key): value for key, value in verl.items()}))
    return rows


def _keys(cell):
    return {key: _value(text) for key, text in re.findall(r"`([\w.]+)`(?: \((.+?)\))?", cell)}


def _value(text):
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return _WORDS.get(text, text) if text else UNSTATED


def _in_full(key):
    return re.sub(r"^(actor|rollout|model)\.", r"actor_rollout_ref.\1.", key)
