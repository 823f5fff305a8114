"""The run folder: its lock, its logs and its checkpoints. Nothing here imports torch."""
