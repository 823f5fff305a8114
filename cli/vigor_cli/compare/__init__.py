"""`vigor compare`: variants of one config, trained on equal generated rollouts over seeds."""
