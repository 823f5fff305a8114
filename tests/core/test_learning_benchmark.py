import numpy as np
import pytest
import torch

from benchmarks.learning import search, training
from benchmarks.learning.model import Policy
from benchmarks.learning.setups import RECOMMENDED, setups
from benchmarks.learning.task import SUMS, pass_rates, tens_pass_rates
from tests.support.processes import ROOT
from vigor_core import Recipe, Wanted
from vigor_trainer.config import load_config


def untrained(_=None):
    """Inclined to the digits 0 and 1, so that it solves a few sums by chance."""
    torch.manual_seed(0)
    policy = Policy()
    policy.head.bias.data[:2] += 3
    return policy


@pytest.mark.parametrize(("regime", "exact"), [("mixed", pass_rates), ("open", tens_pass_rates)])
def test_sampled_rewards_match_the_exact_pass_rate(regime, exact):
    policy, problem = untrained(), np.flatnonzero(SUMS[:, 4:].max(1) <= 1)[7]
    wanted = [Wanted(str(problem), index, 0) for index in range(20_000)]
    _, rewards = zip(
        *training._sample(regime, policy, np.random.default_rng(0), wanted), strict=True
    )
    assert np.mean(rewards) == pytest.approx(exact(policy, [problem])[0], rel=0.15)


def test_results_are_kept_and_not_trained_again(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "starting_model", untrained)
    path, chosen = tmp_path / "results.jsonl", [setups("mixed")[n] for n in ("RL-ZVP", RECOMMENDED)]
    first = [search.Results(path, 1024).of("mixed", setup, 0.004, [0]) for setup in chosen]
    assert all(run.steps and len(run.scores) == 17 for (run,) in first)
    monkeypatch.setattr(search, "train", None)
    assert [search.Results(path, 1024).of("mixed", setup, 0.004, [0]) for setup in chosen] == first


def test_the_recommended_config_is_the_set_up_that_was_measured():
    config, measured = load_config(ROOT / "configs/recommended.toml"), setups("mixed")[RECOMMENDED]
    recipe = Recipe.of(measured, config.batch.prompts, selector=measured.selector)
    assert (config.recipe(), config.loss) == (recipe, measured.loss)
