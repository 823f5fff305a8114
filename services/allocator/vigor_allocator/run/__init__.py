"""One batch, as its owner runs it."""
