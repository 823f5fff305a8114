"""Runs set-ups on recorded pass rates, without a model. It predicts cost, not learning."""
