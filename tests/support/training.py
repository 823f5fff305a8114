"""Short training runs of a tiny model, and a reward that even a random one sometimes earns."""

import json
from dataclasses import dataclass
from pathlib import Path

from vigor_trainer.config import load_config
from vigor_trainer.diagnosis import diagnose
from vigor_trainer.store.folder import RunFolder

PLUGIN = f"{Path(__file__).with_name('training_reward.py')}:starts_in_ascii"
ROW_PLUGIN = PLUGIN.replace("starts_in_ascii", "as_the_row_says")

CONFIG = """
[run]
steps = 4

[model]
name = "{model}"

[data]
train = "train.jsonl"
eval = "eval.jsonl"
task = {{ type = "custom", name = "starts_in_ascii" }}

[batch]
prompts = 4

[strategy]
rounds = 3

[sampling]
max_tokens = 3

[optimizer]
lr = 3e-3

[checkpoint]
every = 2

[verifier]
plugins = ["{plugin}"]
workers = 1
"""


def write_experiment(folder, model, rows=24):
    for name, numbers in {"train": range(rows), "eval": range(100, 116)}.items():
        lines = (json.dumps({"prompt": f"{n} + {n}?", "answer": str(2 * n)}) for n in numbers)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    (folder / "tiny.toml").write_text(CONFIG.format(model=model, plugin=PLUGIN))
    return folder / "tiny.toml"


@dataclass
class Experiment:
    """Runs of one config beside each other, against an allocator that is already up."""

    config: Path
    url: str

    def arguments(self, name, *overrides):
        folder = self.config.parent / name
        return [f"--run.dir={folder}", f"--allocator.url={self.url}", *map(str, overrides)]

    def folder(self, name):
        return RunFolder(self.config.parent / name)

    def train(self, name, *overrides):
        """In this process, which saves the seconds that importing torch takes."""
        from vigor_trainer.loop.start import train

        with self.folder(name).claimed():
            config = load_config(self.config, self.arguments(name, *overrides))
            self.status = train(config, [self.url])
        return self.folder(name)


def weights(folder):
    from safetensors.torch import load_file

    # Copies, since `load_file` maps the file, and a test may write over it.
    files = folder.model.glob("*.safetensors")
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def largest_difference(one, other):
    ours, theirs = weights(one), weights(other)
    assert ours and ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def steps(folder):
    return [line for line in folder.metrics.read() if line["step"]]


def diagnosed(folder):
    return {each.name: each for each in diagnose(folder.record().config, folder.metrics.read())}


def prompt_ids(folder):
    return [[prompt["id"] for prompt in line["prompts"]] for line in folder.history.read()]
