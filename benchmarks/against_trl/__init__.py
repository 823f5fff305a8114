"""Whole training steps of `vigor train`, of TRL, and of TRL through our adapter."""
