import json
import tomllib
from collections import Counter
from types import SimpleNamespace

import pytest
import tomli_w

from vigor_core import Curriculum, Recipe, Visit
from vigor_core.mix import WeightedSource
from vigor_core.selectors import SELECTORS
from vigor_proto import Method, VigorError
from vigor_proto.batches import Allocation
from vigor_trainer.config import Config, load_config
from vigor_trainer.data import load_dataset
from vigor_trainer.loop.batch_builder import BatchBuilder
from vigor_trainer.loop.metrics import source_metrics
from vigor_trainer.store.changes import changes_since, stored_form

MIX = """
model.name = "none"
batch.prompts = 4
[data]
system_prompt = "Be brief."
instruction = "Box it."
eval = { code = "code.csv", other = "math.jsonl" }
[[data.train]]
name = "math"
path = "math.jsonl"
weight = 3
task = { format = "boxed" }
[[data.train]]
name = "code"
path = "code.csv"
columns = { question = "ask", tests = "checks" }
template = "Task: {prompt}"
instruction = "Be quick."
system_prompt = ""
"""


class Characters:
    chat_template = None

    def encode(self, text, **_):
        return list(map(ord, text))


@pytest.fixture
def configure(tmp_path):
    rows = [json.dumps({"question": f"{n} + 1?", "answer": n + 1}) for n in range(6)]
    (tmp_path / "math.jsonl").write_text("\n".join(rows))
    rows = [f"Return {n}.,assert f() == {n}" for n in range(30)]
    (tmp_path / "code.csv").write_text("\n".join(["ask,checks", *rows]))

    def configure(text=MIX):
        (tmp_path / "mix.toml").write_text(text)
        return load_config(tmp_path / "mix.toml")

    return configure


def dataset_of(config):
    return load_dataset(config.data.train, config.data, Characters())


def test_each_source_is_read_with_its_own_keys(configure):
    config = configure()
    examples = {example.id: example for example in dataset_of(config).examples}
    math, code = examples["math:row-1"], examples["code:row-1"]
    assert "".join(map(chr, math.token_ids)) == "Be brief.\n\n0 + 1?\n\nBox it.\n\n"
    text = "".join(map(chr, code.token_ids))
    assert text.startswith("Task: Return 0.") and text.endswith("Be quick.\n\n")
    assert (math.source, math.task.format, code.task.type) == ("math", "boxed", "code")
    instructions = {name: s.config.instruction for name, s in config.data.eval_sets.items()}
    assert instructions == {"code": "Be quick.", "other": "Box it."}


def test_a_stored_config_reads_the_same_data(configure):
    config = configure()
    stored = tomllib.loads(tomli_w.dumps(stored_form(config)))
    assert changes_since(stored, config) == []
    assert dataset_of(Config.model_validate(stored)) == dataset_of(config)


def test_a_resume_is_exact_and_may_change_the_weights(configure):
    config = configure()
    dataset = dataset_of(config)
    first, resumed = BatchBuilder(config, dataset), BatchBuilder(config, dataset)
    first.batch(1, "run"), first.batch(2, "run")
    state = json.loads(json.dumps(first.state()))
    resumed.restore(state)
    for step in range(2, 8):
        batch = resumed.batch(step, "run")
        assert batch == first.batch(step, "run")
        assert Counter(resumed.source_of(p.id) for p in batch.prompts) == {"math": 3, "code": 1}
    for weight in ("weight = 1", ""):
        changed = configure(MIX.replace("weight = 3", weight))
        assert dataset_of(changed).fingerprint == dataset.fingerprint
        builder = BatchBuilder(changed, dataset)
        builder.restore(state)
        drawn = Counter(builder.source_of(p.id) for p in builder.batch(3, "run").prompts)
        assert drawn["code"] >= 2
        BatchBuilder(config, dataset).restore(builder.state())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight = 3", "weight = 0", "the source 'math': weight: give a number above 0.*not 0"),
        ("weight = 3", 'weight = "a lot"', "the source 'math': weight: .* not 'a lot'"),
        ("weight = 3", "weight = nan", "the source 'math': weight: .* not nan"),
        ("weight = 3", "weight = true", "the source 'math': weight: .* not True"),
        ("weight = 3", "wieght = 3", "'math' has the unknown key 'wieght'; did you mean weight"),
        ('name = "math"', 'name = "code"', "2 sources have the name 'code'"),
        ('name = "math"', 'name = "a/b"', "name: give 1 to 64 characters.* not 'a/b'"),
        ('path = "math.jsonl"', "", "the source 'math' needs one path"),
        ('"boxed"', '"round"', "the source 'math': task.format: "),
        ('{ code = "code.csv", other = "math.jsonl" }', '[{path = "a", weight = 2}]', "set 'a'"),
        ('{ code = "code.csv", other = "math.jsonl" }', "3", "data.eval: give a path"),
    ],
)
def test_a_bad_source_is_named(configure, old, new, message):
    with pytest.raises(VigorError, match=message) as refusal:
        configure(MIX.replace(old, new))
    assert "list[" not in str(refusal.value)


def test_each_source_has_the_reward_of_its_first_rounds():
    def group(prompt_id, *rewards):
        rollouts = [
            SimpleNamespace(reward=r, round=n // 2, audit=False) for n, r in enumerate(rewards)
        ]
        return SimpleNamespace(prompt_id=prompt_id, rollouts=rollouts)

    groups = [group("a1", 0, 1, 1, 1), group("b1", 0, 0), group("a2", 1, 1), group("c1")]
    assert source_metrics(groups, lambda prompt_id: prompt_id[0]) == {
        "a": {"prompts": 2, "reward": 0.75},
        "b": {"prompts": 1, "reward": 0},
    }


def test_a_source_too_small_for_its_share_is_named(configure):
    config = configure(MIX.replace("prompts = 4", "prompts = 12"))
    with pytest.raises(VigorError, match=r"'math' gives 9 of a batch's 12 prompts.* only 6"):
        BatchBuilder(config, dataset_of(config))


@pytest.mark.parametrize("strategy", ["uniform", "dapo", "pilot_commit"])
@pytest.mark.parametrize("selector", SELECTORS)
def test_weights_hold_under_every_selector(selector, strategy):
    """Only `b` ever has mixed groups, so a selector left to itself would favour it."""
    sizes, weights = {"a": 40, "b": 200, "c": 9}, {"a": 0.7, "b": 0.25, "c": 0.05}
    rewards = {"a": [1, 1], "b": [0, 1], "c": [0, 0]}
    mix = [WeightedSource(s, [f"{s}{n}" for n in range(sizes[s])], weights[s]) for s in sizes]
    recipe = Recipe.of(
        Allocation(strategy=Method(name=strategy)), 6, selector=Method(name=selector)
    )

    def fresh():
        return Curriculum(recipe, [key for source in mix for key in source.ids], mix=mix)

    curriculum, tried = fresh(), Counter()
    for step in range(1, 61):
        resumed = fresh()
        resumed.load_state(curriculum.state())
        ids = [choice.id for choice in curriculum.select(step)]
        assert ids == [choice.id for choice in resumed.select(step)]
        assert len(set(ids)) == len(ids) == recipe.prompts
        # Only the first wave is tried.
        tried.update(key[0] for key in ids[:6])
        visits = [Visit(k, "kept" if k[0] == "b" else "dropped", rewards[k[0]]) for k in ids[:6]]
        curriculum.observe(step, visits + [Visit(key, "skipped", []) for key in ids[6:]])
    assert {name: count / 360 for name, count in tried.items()} == pytest.approx(weights, abs=0.03)
