import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaModel

from benchmarks.learning import held_out, report, smollm, smollm_study, smollm_top, tiny_study
from benchmarks.learning.policy import Answer
from benchmarks.learning.results import NotRunError, Point, Results, Scenario
from benchmarks.learning.search import SearchSpace, climb
from benchmarks.learning.setups import BEST, PLAIN
from benchmarks.learning.study import changed
from benchmarks.learning.tiny import starting_policy
from benchmarks.learning.training import Setup, TrainingRun
from tests.support.processes import ROOT
from vigor_cli.main import main
from vigor_trainer.config import load_config

SHORT = Scenario("mixed", starting_policy, 1024, [0.5, 1])


@pytest.fixture(scope="module")
def stored():
    return tiny_study.TinyStudy(Results(tiny_study.RESULTS, train=False))


@pytest.fixture(scope="module")
def smol():
    return smollm_study.SmolStudies(Results(smollm_study.RESULTS, train=False))


@pytest.mark.parametrize("regime", ["mixed", "open"])
def test_sampled_rewards_match_the_exact_pass_rate(regime):
    policy, problems = starting_policy(regime), np.arange(0, 10_000, 1111)
    answers = policy.sample(problems.repeat(4000).tolist(), np.random.default_rng(0))
    sampled = np.reshape([policy.reward(answer) for answer in answers], (-1, 4000)).mean(1)
    assert sampled == pytest.approx(policy.pass_rates(problems), abs=0.03)


def test_a_worked_sum_adds_one_term_in_each_step():
    assert smollm.worked_sum([23, 45, 17, 30]) == "23+45+17+30=68+17+30=85+30=115\n"


def test_new_sums_share_no_addition_with_what_is_trained_on():
    def steps(texts):
        lines = ("".join(smollm.ALPHABET[token] for token in text) for text in texts.tolist())
        return [line.split("=")[:2] for line in lines]

    def additions(sums):
        return {step[: len("23+45")] for pair in sums for step in pair}

    old, new = steps(smollm.worked_sums()), steps(smollm.new_sums())
    lessons = 16 * max(smollm.STARTS.values())
    trained = [*(old[problem] for problem in smollm.PROMPTS), *old[-lessons:]]
    assert len({prompt for prompt, _ in old + new}) == len(old) + 500
    assert additions(new).isdisjoint(additions(trained))


@pytest.fixture
def layers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=13, num_hidden_layers=3, num_key_value_heads=2, initializer_range=0.3, **sizes
    )
    return LlamaModel(config)


def test_the_top_layers_sample_and_score_as_the_whole_model_does(layers):
    embeddings = layers.embed_tokens.weight.detach()
    texts = smollm.worked_sums()[:4]
    states = smollm_top.frozen_states(layers, embeddings, texts, trained=2)
    policy = smollm_top.TopLayersPolicy(layers, embeddings, states)
    totals = torch.tensor([9, 10, 15, 16])  # As in 23+45+17=68+17=85.
    whole = (layers(texts).last_hidden_state[:, totals - 1] @ embeddings[:10].T).log_softmax(2)

    answers = policy.sample([0, 1, 2, 3] * 2000, np.random.default_rng(0))
    first_digits = np.bincount([answer.tokens[0] for answer in answers[::4]], minlength=10)
    assert first_digits / 2000 == pytest.approx(whole[0, 0].exp().tolist(), abs=0.03)

    answers = [*set(answers), Answer(0, tuple(texts[0, totals].tolist()))]
    expected, rewards, table = [], [], whole.tolist()
    for problem, tokens in answers:
        is_right = True
        for choice, right in enumerate(texts[problem, totals].tolist()):
            expected.append(table[problem][choice][tokens[choice]] if is_right else 0)
            is_right &= tokens[choice] == right
        rewards.append(is_right)
    assert policy.prepare(answers)().tolist() == pytest.approx(expected, abs=1e-4)
    assert list(map(policy.reward, answers)) == rewards

    right = whole.gather(2, texts[:, totals, None]).sum((1, 2)).exp()
    sampled, _ = policy.qualities(range(4))
    assert sampled.pass_at_1 == pytest.approx(right.mean().item(), rel=1e-3)
    states.digits[0, :] = whole[0].argmax(1)
    assert policy.qualities(range(4))[1] == (0.25, 0.25, 0)


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({}, 2),
        ({"mini_batch_prompts": 16, "replay_updates": 3}, 10),
        ({"advantage": {"name": "likelihood"}, "replay_updates": 1, "max_staleness": 1}, 4),
    ],
)
def test_a_run_counts_what_it_spends(settings, updates):
    run = TrainingRun(starting_policy("mixed"), Setup(prompts=32, lr=0.001, **settings), seed=0)
    _, second = itertools.islice(run.steps(), 2)
    assert second[:3] == (512, 1536, updates)


def test_runs_are_kept_and_only_a_longer_one_is_trained_again(tmp_path):
    path, setup = tmp_path / "runs.jsonl", Setup(lr=0.002)
    half = Results(path, train=True).curve(SHORT, setup, 0, 0.5)
    assert Results(path, train=False).curve(SHORT, setup, 0, 0.5) == half
    for other, share in [(setup, 1), (changed(setup, lr=0.001), 0.5)]:
        with pytest.raises(NotRunError):
            Results(path, train=False).curve(SHORT, other, 0, share)
    whole = Results(path, train=True).curve(SHORT, setup, 0, 1)
    assert [point.rollouts for point in whole] == [0, 512, 1024]
    assert whole[1].pass_at_1 == half[1].pass_at_1


def test_the_search_moves_each_setting_both_ways_within_its_trials():
    space = SearchSpace(dict, {"a": range(9), "b": range(9)}, {"a": 4, "b": 4})

    def cost(setup):
        return abs(setup["a"] - 6) + abs(setup["b"] - 2)

    assert climb(space, cost, trials=20)[0] == {"a": 6, "b": 2}
    assert len(climb(space, cost, trials=3)) == 3


def test_a_set_up_matches_the_baseline_only_once_its_pass_at_8_does_too():
    def runs(pass_at_1, pass_at_8):
        return [[Point(0, 0, 0, 0, 0, 0, 0), Point(100, 0, 0, 0, pass_at_1, pass_at_8, 0)]] * 3

    def needed(*rival):
        return report.rollouts_to_match(runs(*rival), runs(0.2, 0.5), 100).mean

    assert needed(0.8, 1.0) == pytest.approx(50, abs=0.3)
    assert needed(0.25, 1.0) == pytest.approx(80, abs=0.3)
    assert needed(0.8, 0.4) is None


@pytest.mark.parametrize("name", ["recommended", "quickstart", "gsm8k", "single-gpu-24gb"])
def test_each_config_has_a_method_that_was_measured(smol, name):
    config = load_config(ROOT / f"configs/{name}.toml")
    for study in smol.studies.values():
        measured = study.setups[BEST if name == "recommended" else smollm_study.STARTER]
        assert config.recipe() == changed(measured, prompts=config.batch.prompts).recipe()
        assert config.replay.updates == measured.replay_updates
        assert config.replay.batches == measured.replay_batches
        if name == "recommended":
            assert config.optimizer.warmup_steps == measured.warmup_steps


def test_the_starters_match_plain_grpo_on_fewer_rollouts(smol):
    for start in smol.studies:
        curves, budget = smol.curves(start), smollm_study.BUDGET
        needed = report.rollouts_to_match(curves[smollm_study.STARTER], curves[PLAIN], budget)
        assert needed.mean < budget


def test_warm_up_raises_the_learning_rate_in_equal_parts():
    def first_change(warmup_steps):
        policy = starting_policy("mixed")
        before = parameters_to_vector(policy.parameters())
        next(TrainingRun(policy, Setup(lr=0.004, warmup_steps=warmup_steps), seed=0).steps())
        return (parameters_to_vector(policy.parameters()) - before).abs().max().item()

    # Adam's first update moves a weight by the learning rate.
    assert [first_change(1), first_change(4)] == pytest.approx([0.004, 0.001], rel=0.01)


def test_init_writes_the_demos_method(tmp_path):
    main(["init", str(tmp_path)])
    written, demo = map(load_config, (tmp_path / "train.toml", ROOT / "configs/quickstart.toml"))
    assert (written.recipe(), written.replay) == (demo.recipe(), demo.replay)


def test_the_manual_shows_the_stored_runs(stored, smol):
    manual = (ROOT / "docs/learning.md").read_text()
    assert next(held_out.HeldOutStudy(Results(held_out.RESULTS, train=False)).tables()) in manual
    for regime in stored.studies:
        assert report.cost_table(stored.curves(regime), tiny_study.BUDGET) in manual
    for start in smol.studies:
        assert report.cost_table(smol.curves(start), smollm_study.BUDGET) in manual
    assert stored.ablations_table() in manual
    assert stored.without_replay_table() in manual
    assert stored.long_runs_table() in manual
    assert smol.other_baselines_table() in manual
    assert smol.allocation_table() in manual
    assert smol.long_runs_table() in manual
