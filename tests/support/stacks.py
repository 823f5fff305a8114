"""What the tests of the verl, slime and SkyRL adapters share."""

import asyncio
import random
import re
import shlex
import statistics
from collections import defaultdict

import pytest

from tests.support.docs import blocks

RATES = (0, 100, 50, 0, 50, 100, 0, 50)
"""Each prompt's chance of a right answer, in percent."""
MEAN_SIZE = 8
ROWS = len(RATES) * MEAN_SIZE


def pasted(command):
    """The arguments that the manual adds to a stack's command."""
    (block,) = [b for b in blocks("docs/integrations.md") if f"{command} ..." in b.text]
    return shlex.split(block.text.partition("...")[2].replace("\\\n", ""))


def question(place, rate):
    return [{"role": "user", "content": f"Question {place}, at {rate}%"}]


class Model:
    """Answers `yes` at the rate that the prompt names, and otherwise `no`."""

    def __init__(self, tokenizer):
        self.tokenizer, self._draw = tokenizer, random.Random(0)

    async def answer(self, prompt_ids):
        rate = int(re.search(r"(\d+)%", self.tokenizer.decode(prompt_ids))[1])
        text = "yes" if self._draw.random() * 100 < rate else "no"
        await asyncio.sleep(self._draw.random() / 100)
        return text, [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]


def by_group(groups, values):
    found = defaultdict(list)
    for group, value in zip(groups, values, strict=True):
        found[group].append(value)
    return found


def assert_own_baselines(groups, rewards, advantages):
    """Every row's advantage is GRPO's within its own group, and the groups are ragged."""
    rewards, advantages = by_group(groups, rewards), by_group(groups, advantages)
    for group, own in rewards.items():
        mean, deviation = statistics.fmean(own), statistics.stdev(own)
        expected = [(reward - mean) / (deviation + 1e-6) for reward in own]
        assert advantages[group] == pytest.approx(expected, abs=1e-4)
    assert len({len(own) for own in rewards.values()}) > 2
    assert len(set(max(rewards.values(), key=len))) == 2
