"""Judges Python solutions against their tests, in the sandbox."""
