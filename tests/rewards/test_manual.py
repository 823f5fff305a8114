"""The examples of rewards in docs/rewards.md and docs/sdk.md, on a real verifier and allocator."""

import shlex
import tomllib

import httpx

from tests.support.docs import example, examples
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_client import Client
from vigor_proto import MathTask, VerifyItem
from vigor_trainer.config import Config
from vigor_trainer.data import Example
from vigor_trainer.rewards import task_of

ROW = Example("a", b"", MathTask(answer="6"), prompt="What is 2 * 3?")
REPLY = r"\boxed{\text{half a dozen, please}}, please"
CONFIGS = [
    example("docs/rewards.md", "[rewards.format]"),
    example("docs/rewards.md", "[rewards.polite]"),
    '[judge]\nurl = "http://judge/v1"\nmodel = "m"\nsecond_opinion = true',
]


def test_the_rewards_page_runs(judge, tmp_path):
    (file := tmp_path / "reward.py").write_text(example("docs/rewards.md", "def brevity"))
    [command] = examples("docs/sdk.md", "sh")
    command = command.replace("http://127.0.0.1:8000/v1", judge.url).replace("reward.py", str(file))
    flags = [*shlex.split(command)[3:], "--workers=1"]
    items, names = [], {}
    for text in CONFIGS:
        config = Config(model={"name": "m"}, data={"train": "t"}, **tomllib.loads(text))
        item = VerifyItem(task=task_of(config, ROW), completions=[REPLY], token_counts=[896])
        items.append(item.model_dump())
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("verifier", *flags) as verifier,
        vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url) as allocator,
    ):
        reply = httpx.post(f"{verifier.url}/v1/verify", json={"items": items}, timeout=120)
        with Client(allocator.url) as names["client"]:
            exec(example("docs/sdk.md", "def short_poems"), names)
            exec(example("docs/sdk.md", '"type": "parts"'), names)
    [shaped], [judged], [second_opinion] = reply.json()["results"]
    assert shaped["rewards"] == {"correct": 0, "format": 1, "length": -0.5}
    assert judged["rewards"] == {"correct": 0, "polite": 1}
    assert second_opinion["reward"] == 1
    assert names["group"].rollouts[0].rewards.keys() == names["parts"].keys()
    poems = names["poems"].rollouts
    assert [rollout.rewards for rollout in poems] == names["short_poems"](poems)
