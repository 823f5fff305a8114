"""A verifier plugin that cannot be learned, so every step of however long a run has a gradient."""

import random


def noise(prompt, completions, data):
    return [random.random() for _ in completions]
