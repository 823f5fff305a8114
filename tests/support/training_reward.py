import time


def starts_in_ascii(prompt, completions, data):
    """A random model of bytes earns this half the time, and quickly learns to do better."""
    return [float(text[:1].isascii()) for text in completions]


def as_the_row_says(prompt, completions, data):
    """The row says whether it wants `ascii`, what that `pays`, and how long grading takes."""
    time.sleep(data.get("takes_s", 0))
    wins = (text[:1].isascii() == data.get("ascii", True) for text in completions)
    return [data.get("pays", 1.0) * has_won for has_won in wins]
