"""A verifier plugin whose rewards differ among the rollouts of even a random model."""


def letters(prompt, completions, data):
    return [sum(map(str.isalpha, text)) / 8 for text in completions]
