"""The HTTP routes for batches, plans and test sets."""
