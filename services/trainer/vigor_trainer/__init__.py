"""The trainer. Its public surface is the config file and the run folder."""
