"""Says why a run is not learning, from its config and the lines of `metrics.jsonl` alone."""

from vigor_trainer.diagnosis.diagnoser import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
