"""A whole config, and the combinations of its sections that make no sense."""

from typing import Any, Self

from pydantic import model_validator

from vigor_proto import Method, Sampling
from vigor_trainer.config.learning import LearningConfig
from vigor_trainer.config.sections import (
    BatchConfig,
    CheckpointConfig,
    EvalConfig,
    LoggingConfig,
    RunConfig,
)
from vigor_trainer.config.services import AllocatorConfig, EngineConfig, VerifierConfig
from vigor_trainer.data import DataConfig

DEFAULT_METHODS = {"strategy": "vigor", "selector": "shuffle", "advantage": "grpo"}


class Config(LearningConfig):
    run: RunConfig = RunConfig()
    data: DataConfig
    batch: BatchConfig = BatchConfig()
    selector: Method
    """Which prompts a step gets: `name`, and that selector's settings. Default: `shuffle`."""
    strategy: Method
    """How many rollouts each gets: `name`, and that strategy's settings. Default: `vigor`."""
    filter: Method | None = None
    """Keeps part of each group out of the loss, such as `pods`. Default: none."""
    advantage: Method
    """How rewards become advantages: `name`, and its settings. Default: `grpo`."""
    sampling: Sampling = Sampling()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    engine: EngineConfig = EngineConfig()
    allocator: AllocatorConfig = AllocatorConfig()
    verifier: VerifierConfig = VerifierConfig()

    @model_validator(mode="before")
    @classmethod
    def _name_default_methods(cls, sections: dict[str, Any]) -> dict[str, Any]:
        named = dict(sections)
        for section, name in DEFAULT_METHODS.items():
            if isinstance(given := sections.get(section, {}), dict):
                named[section] = {"name": name, **given}
        return named

    @model_validator(mode="after")
    def _samples_can_teach(self) -> Self:
        if self.sampling.temperature == 0:
            raise ValueError(
                "sampling.temperature = 0 makes a group's rollouts identical, so nothing would be "
                "learned; for greedy evaluation set eval.temperature"
            )
        return self

    @model_validator(mode="after")
    def _engines_can_overlap(self) -> Self:
        if self.engine.colocate and self.trainer.max_staleness:
            raise ValueError(
                "trainer.max_staleness generates during training, but with engine.colocate the "
                "engines sleep then; give them GPUs of their own, or set max_staleness = 0"
            )
        return self
