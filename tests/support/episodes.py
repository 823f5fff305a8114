"""Episodes to train on, and the check that the trainer scores them as the engines sampled them."""

import random

import torch
from transformers import AutoTokenizer

from tests.support.learning import build_learner, logprobs_of
from tests.support.processes import vigor_server
from vigor_core.advantages import Grpo
from vigor_proto import Group, Rollout

AGENT = "tests.support.training_agents:solve"


def make_episode(model, turns, **fields):
    """Each turn is its parent's place or None, its context, and its sampled tokens."""
    seen, token_ids, logprobs, mask = [], [], [], []
    for parent, context, sampled in turns:
        before = ([] if parent is None else seen[parent]) + context
        seen.append(before + sampled)
        with torch.no_grad():
            logprobs += [0.0] * len(context) + logprobs_of(model, before, sampled).tolist()
        token_ids += context + sampled
        mask += [0] * len(context) + [1] * len(sampled)
    outline = [
        {"parent": p, "context_tokens": len(c), "sampled_tokens": len(s), "finish_reason": "stop"}
        for p, c, s in turns
    ]
    usual = {"index": 0, "round": 1, "text": "", "finish_reason": "stop", "policy_version": 0}
    flat = {"token_ids": token_ids, "logprobs": logprobs, "loss_mask": mask}
    return Rollout(**usual | flat | fields, turns=outline, end="done")


def group_of(episodes, name="episodes"):
    fields = {"seq": 1, "prompt_token_ids": [], "metadata": {"temperature": 1.0}}
    return Group(**fields, prompt_id=name, outcome="kept", rollouts=episodes)


def random_episodes(model, history):
    """Episodes of one to three turns. The last group is all wrong.

    Their `history` is "appended" to, which makes one row. The same episodes make a row for each
    turn if it is "repeated" in full. If it is "dropped", those rows have nothing in common.
    """
    rng, groups = random.Random(0), []

    def tokens():
        return rng.choices(range(3, 259), k=rng.randint(1, 6))

    for rewards in ([1.0, 0.0, 0.0], [0.0, 1.0], [1.0, 1.0, 0.0], [0.0, 0.0]):
        opening, episodes = tokens(), []
        for index, advantage in enumerate(Grpo().scores(rewards)):
            turns, earlier = [], []
            for turn in range(3 - index):
                context, sampled = tokens() if turn else opening, tokens()
                parent = turn - 1 if turn and history == "appended" else None
                turns.append((parent, earlier + context, sampled))
                earlier = earlier + context + sampled if history == "repeated" else []
            scored = {"index": index, "reward": rewards[index], "advantage": advantage}
            episodes.append(make_episode(model, turns, **scored))
        groups.append(group_of(episodes, name=f"p{len(groups)}"))
    return groups


def agents_service(model, allocator_url):
    flags = ["--model", model, "--allocator", allocator_url, "--workers", 1]
    return vigor_server("agents", *flags, "--name", "forks", "--function", AGENT)


def assert_trainer_scores_as_engines_did(client, folder, tolerance):
    """The engines must hold the model in `folder`. Returns the largest logprob gap."""
    prompts = [
        {
            "id": f"p{n}",
            "text": f"Game {n}",
            "agent": {"name": "forks"},
            "task": {"type": "episode"},
        }
        for n in range(4)
    ]
    sampling = {"max_tokens": 6, "temperature": 0.8}
    batch = {"prompts": prompts, "strategy": {"name": "uniform", "rollouts": 2}}
    groups = client.run(batch | {"sampling": sampling, "seed": 0}).groups
    episodes = [rollout for group in groups for rollout in group.rollouts]
    assert [[turn.parent for turn in each.turns] for each in episodes] == [
        [None, 0, 0, 1, None]
    ] * 8

    tokenizer = AutoTokenizer.from_pretrained(folder)
    sampled = [span.token_ids.tolist() for r in episodes for span in r.spans if span.is_sampled]
    again = [tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) for ids in sampled]
    assert again[::5] != sampled[::5], "no first turn was sampled in a non-canonical split"

    learner = build_learner(folder)
    for group in groups:
        # With an advantage, every episode goes through the model.
        rollouts = [rollout.model_copy(update={"advantage": 1.0}) for rollout in group.rollouts]
        learner.add(group.model_copy(update={"rollouts": rollouts}), sampling["temperature"])
    stats = learner.finish(1)
    assert stats.trained_tokens == sum(map(len, sampled))
    assert stats.logprob_gap_max < tolerance
    return stats.logprob_gap_max
