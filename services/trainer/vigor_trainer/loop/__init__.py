"""The training loop. Rank 0 runs it, and the other ranks follow its calls to the learner."""
