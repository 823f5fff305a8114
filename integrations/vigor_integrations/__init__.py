"""Adapters for other RL stacks. Each is imported only on request."""
