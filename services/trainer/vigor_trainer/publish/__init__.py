"""Gets a trainer's new weights to the engines."""

from vigor_trainer.publish.publisher import Publisher

__all__ = ["Publisher"]
