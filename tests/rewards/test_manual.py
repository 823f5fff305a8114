"""Every example of docs/rewards.md, on a real verifier and allocator."""

import shlex
import tomllib

import httpx

from tests.support.docs import examples
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_proto import MathTask, VerifyItem
from vigor_trainer.config import Config
from vigor_trainer.data import Example
from vigor_trainer.rewards import task_of

ROW = Example("a", b"", MathTask(answer="6"), row={"ending": "please"}, prompt="What is 2 * 3?")
REPLY = r"\boxed{\text{half a dozen, please}}, please"
PARTS_OF_EACH_CONFIG = [
    {"correct": 0, "format": 1, "length": -0.5},
    None,
    {"correct": 0, "brevity": 0},
    {"correct": 1, "shouts": 0},
    {"correct": 0, "polite": 1},
    None,
]


def test_the_rewards_page_runs(judge, tmp_path):
    functions, *programs = examples("docs/rewards.md", "python")
    (file := tmp_path / "reward.py").write_text(functions)
    [command] = examples("docs/rewards.md", "sh")
    command = command.replace("http://127.0.0.1:8000/v1", judge.url).replace("reward.py", str(file))
    flags = [*shlex.split(command)[3:], "--plugin", f"{file}:rhyme", "--workers=1"]
    items, names = [], {}
    for example in examples("docs/rewards.md", "toml"):
        config = Config(model={"name": "m"}, data={"train": "t"}, **tomllib.loads(example))
        item = VerifyItem(task=task_of(config, ROW), completions=[REPLY], token_counts=[896])
        items.append(item.model_dump())
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("verifier", *flags) as verifier,
        vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url) as allocator,
    ):
        reply = httpx.post(f"{verifier.url}/v1/verify", json={"items": items}, timeout=120)
        for program in programs:
            exec(program.replace("http://127.0.0.1:8700", allocator.url), names)
    verdicts = [verdict for [verdict] in reply.json()["results"]]
    assert [verdict["rewards"] for verdict in verdicts] == PARTS_OF_EACH_CONFIG
    assert (verdicts[1]["reward"], verdicts[-1]["reward"]) == (0, 1)
    assert names["group"].rollouts[0].rewards.keys() == names["parts"].keys()
    poems = names["poems"].rollouts
    assert [rollout.rewards for rollout in poems] == names["short_poems"](poems)
