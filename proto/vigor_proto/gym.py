"""What the dataset loader and the verifier both know of reasoning-gym."""

NOT_INSTALLED = "reasoning-gym is not installed: pip install 'vigor-rl[gym]'"

# Found by scoring right and wrong answers to each dataset: see `benchmarks/gym_scorers.py`.
_REFUSED = {
    "coin_flip": "its scorer takes 0 for any probability below 1",
    "composite": "it has no scorer of its own; list its datasets as sources, with weights",
    "game_of_life_halting": "its scorer takes any text for True",
    "propositional_logic": "its scorer takes a copy of a premise for a conclusion",
    "puzzle24": "its scorer does not check that the given numbers are used",
}


def why_refused(dataset: str) -> str | None:
    reason = _REFUSED.get(dataset)
    return reason and f"reasoning-gym's {dataset} is refused, since {reason}"
