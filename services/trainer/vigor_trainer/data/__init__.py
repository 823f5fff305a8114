"""Datasets as users have them, read into token ids and tasks."""

from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.loading import Dataset, Example, load_dataset

__all__ = ["DataConfig", "Dataset", "Example", "load_dataset"]
