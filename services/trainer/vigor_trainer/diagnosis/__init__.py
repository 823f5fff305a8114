"""Says why a run is not learning, from its config and the lines of `metrics.jsonl` alone.

`window` pools the latest steps. `rollouts`, `learning` and `speed` hold the checks, each a function
of that window and the config. `diagnoser` runs them, and lets a cause hide its symptoms.
"""

from vigor_trainer.diagnosis.diagnoser import Diagnoser, Diagnosis, diagnose

__all__ = ["Diagnoser", "Diagnosis", "diagnose"]
