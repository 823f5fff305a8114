"""Which allocation learns fastest: real GRPO on a tiny transformer, in one process."""
