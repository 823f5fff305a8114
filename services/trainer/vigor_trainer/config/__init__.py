"""The config file: its sections, and reading it. Nothing here imports torch."""

from vigor_trainer.config.loading import load_config
from vigor_trainer.config.schema import Config

__all__ = ["Config", "load_config"]
