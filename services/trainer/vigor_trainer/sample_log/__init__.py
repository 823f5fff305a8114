"""The rollouts that a run keeps as text, in `samples.jsonl` and `failures.jsonl`."""
