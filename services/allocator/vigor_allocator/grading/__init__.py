"""Gets rewards from the verifiers."""
