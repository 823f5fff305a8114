"""Checks and times the CUDA paths of the trainer and the built-in engine. See docs/gpu.md.

In `results.json`, `passed` says whether every stage did, and `stages.NAME.cases` has each case's
`status`, `seconds` and figures, or its `error`. `targets` compares the trainer's speed with that of
a plain transformers step (`stages.trainer_speed`).
"""
