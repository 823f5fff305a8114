def starts_in_ascii(prompt, completions, data):
    """A random model of bytes earns this half the time, and quickly learns to do better."""
    return [float(text[:1].isascii()) for text in completions]
