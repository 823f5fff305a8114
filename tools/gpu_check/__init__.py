"""Checks and times the CUDA paths of the trainer and the built-in engine. See docs/gpu-check.md."""
