"""A whole config, and the combinations of its sections that make no sense."""

from typing import Any, Self

from pydantic import Field, model_validator

from vigor_core import Recipe, Rules
from vigor_proto import Method, Sampling
from vigor_proto.batches import Allocation
from vigor_proto.episodes import EpisodeLimits
from vigor_proto.rewards import CORRECT, PartName
from vigor_proto.tasks import MAX_TASK_PARTS
from vigor_trainer.config.agent import AgentConfig
from vigor_trainer.config.learning import LearningConfig
from vigor_trainer.config.rewards import JudgeConfig, RewardConfig
from vigor_trainer.config.sections import (
    BatchConfig,
    CheckpointConfig,
    EvalConfig,
    LoggingConfig,
    RunConfig,
)
from vigor_trainer.config.services import AllocatorConfig, EngineConfig, VerifierConfig
from vigor_trainer.data import DataConfig
from vigor_trainer.data.config import NO_TASK, SEEDS_PREFIX

DEFAULT_METHODS = {"strategy": "vigor", "selector": "shuffle", "advantage": "grpo"}
# Methods that are off unless the config has their section.
OPTIONAL_METHODS = {"filter": "pods", "temperature": "erpo", "reuse": "ar3po"}
_WITHOUT_A_DATASET = f"{SEEDS_PREFIX}1000"


class Config(LearningConfig):
    run: RunConfig = RunConfig()
    data: DataConfig
    agent: AgentConfig | None = None
    rewards: dict[PartName, RewardConfig] = Field(
        default_factory=dict, max_length=MAX_TASK_PARTS - 1
    )
    judge: JudgeConfig = JudgeConfig()
    batch: BatchConfig = BatchConfig()
    selector: Method
    """Which prompts a step gets: `name`, and that selector's settings. Default: `shuffle`."""
    strategy: Method
    """How many rollouts a prompt gets: `name`, and that strategy's settings. Default: `vigor`."""
    filter: Method | None = None
    """Keeps part of each group out of the loss, such as `pods`. Default: none."""
    advantage: Method
    """How rewards become advantages: `name`, and its settings. Default: `grpo`."""
    temperature: Method | None = None
    """Sets each prompt's temperature from its history: `erpo`. Default: none."""
    reuse: Method | None = None
    """Lets an all-wrong group borrow an earlier correct response: `ar3po`. Default: none."""
    sampling: Sampling = Sampling()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    engine: EngineConfig = EngineConfig()
    allocator: AllocatorConfig = AllocatorConfig()
    verifier: VerifierConfig = VerifierConfig()

    @property
    def starts_engines(self) -> bool:
        return not (self.allocator.url or self.engine.url)

    @property
    def reward_functions(self) -> list[str]:
        """What a verifier has to import for this run."""
        of_parts = [part.function for part in self.rewards.values() if part.function]
        return list(dict.fromkeys([*self.verifier.plugins, *of_parts]))

    @property
    def episode_limits(self) -> EpisodeLimits:
        return self.agent.limits if self.agent else EpisodeLimits()

    def recipe(self) -> Recipe:
        return Recipe.of(
            self._allocation(),
            self.batch.prompts,
            selector=self.selector,
            temperature=self.temperature,
            reuse=self.reuse,
            base_temperature=self.sampling.temperature,
        )

    def _allocation(self) -> Allocation:
        return Allocation(
            strategy=self.strategy,
            advantage=self.advantage,
            filter=self.filter,
            success_threshold=self.batch.success_threshold,
        )

    @model_validator(mode="before")
    @classmethod
    def _name_default_methods(cls, given: dict[str, Any]) -> dict[str, Any]:
        sections: dict[str, Any] = {section: {} for section in DEFAULT_METHODS} | given
        for section, name in (DEFAULT_METHODS | OPTIONAL_METHODS).items():
            if isinstance(sections.get(section), dict):
                sections[section] = {"name": name, **sections[section]}
        return sections

    @model_validator(mode="before")
    @classmethod
    def _let_an_agent_do_without_data(cls, given: dict[str, Any]) -> dict[str, Any]:
        agent, data = given.get("agent"), given.get("data", {})
        if isinstance(agent, dict) and not agent.get("tools") and isinstance(data, dict):
            return given | {"data": {"train": _WITHOUT_A_DATASET} | data}
        return given

    @model_validator(mode="after")
    def _fill_in_method_defaults(self) -> Self:
        # Store the rules as the user wrote them: the recipe's are sized for this `batch.prompts`.
        resolved = self.recipe().resolved() | Rules.of(self._allocation()).resolved()
        for section, method in resolved.items():
            setattr(self, section, method)
        return self

    @model_validator(mode="after")
    def _generate_during_replay(self) -> Self:
        replays = self.replay and self.replay.updates
        is_given = "max_staleness" in self.trainer.model_fields_set
        if replays and self.engine.has_own_gpus and not is_given:
            self.trainer = self.trainer.model_copy(update={"max_staleness": 1})
            self.loss = self.loss.resolved(engines_differ=True)
        return self

    @model_validator(mode="after")
    def _correct_16_bit_engines(self) -> Self:
        if self.engine.dtype in ("bfloat16", "float16"):
            self.loss = self.loss.resolved(engines_differ=True)
        return self

    @model_validator(mode="after")
    def _groups_can_differ(self) -> Self:
        if self.sampling.temperature == 0:
            raise ValueError(
                "sampling.temperature = 0 makes a group's rollouts identical, so nothing would be "
                "learned; for greedy evaluation set eval.temperature"
            )
        recipe = self.recipe()
        if recipe.rules.cost(recipe.prompts).largest_group < 2:
            raise ValueError(
                "strategy: a group of one rollout has nothing to be compared with, so nothing "
                "would be learned; give each prompt at least 2"
            )
        return self

    @model_validator(mode="after")
    def _rewards_can_be_scored(self) -> Self:
        has_judge = self.judge.url or self.verifier.url or self.allocator.url
        sources = [*(source.name for source in self.data.train_sources), *self.data.eval_sets]
        for name, part in self.rewards.items():
            if name != CORRECT and not part.kinds:
                raise ValueError(
                    f"rewards.{name}: give it a function, a rubric, a format or an "
                    "overlong_buffer; only rewards.correct is the row's own task"
                )
            if name == CORRECT and part.sources:
                raise ValueError("rewards.correct takes no sources; give a source its own task")
            if unknown := [source for source in part.sources if source not in sources]:
                raise ValueError(
                    f"rewards.{name}.sources: there is no {unknown[0]!r} among {', '.join(sources)}"
                )
            if part.rubric and not has_judge:
                raise ValueError(f"rewards.{name}: a rubric needs [judge], with url and model")
            if (part.overlong_buffer or 0) > self.sampling.max_tokens:
                raise ValueError(
                    f"rewards.{name}.overlong_buffer ({part.overlong_buffer}) exceeds "
                    f"sampling.max_tokens ({self.sampling.max_tokens})"
                )
        for source in (*self.data.train_sources, *self.data.eval_sets.values()):
            if source.config.task.get("type") == "judge" and not has_judge:
                raise ValueError(f"the task of {source.name} needs [judge], with url and model")
            parts = [p for p in self.rewards.values() if source.name in (p.sources or sources)]
            if source.config.task == NO_TASK and not any(p.kinds and p.weight for p in parts):
                raise ValueError(f"the task of {source.name} is `none`, so it needs [rewards.NAME]")
        if self.judge.second_opinion and not has_judge:
            raise ValueError("judge.second_opinion needs judge.url and judge.model")
        if CORRECT in self.rewards and not any(part.weight for part in self.rewards.values()):
            raise ValueError("rewards: every weight is 0, so nothing would be learned")
        return self

    @model_validator(mode="after")
    def _suits_the_agent(self) -> Self:
        for source in (*self.data.train_sources, *self.data.eval_sets.values()):
            is_for_episodes = source.config.task.get("type") == "episode"
            if (is_for_episodes or source.path.startswith(SEEDS_PREFIX)) and not self.agent:
                raise ValueError(f"the rows of {source.name} are for an agent; add [agent]")
            if is_for_episodes and self.agent and self.agent.tools:
                raise ValueError(
                    f"agent.tools give no reward, so {source.name} needs answers or a reward "
                    "function in place of the task `episode`"
                )
            if self.agent and source.config.chat_template_kwargs != self.data.chat_template_kwargs:
                raise ValueError(
                    f"{source.name} has chat_template_kwargs of its own, but an agent's template "
                    "takes only those of [data]"
                )
        for name, part in self.rewards.items():
            if part.overlong_buffer and self.agent:
                raise ValueError(
                    f"rewards.{name}.overlong_buffer is for one completion; to penalize long "
                    "episodes, write a function that takes token_counts"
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
