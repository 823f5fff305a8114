"""Every choice of method in a training run: validated, and checked against each other."""

from dataclasses import dataclass, replace
from typing import Self

from vigor_core.advantages import Likelihood
from vigor_core.revisits import REUSES, TEMPERATURES, Erpo, ResponseReuse
from vigor_core.rules import Rules
from vigor_core.selectors import SELECTORS
from vigor_core.selectors.selector import Selector
from vigor_core.settings import build, refusal
from vigor_core.strategy import Budgeted
from vigor_proto.base import Method
from vigor_proto.batches import Allocation


@dataclass(frozen=True)
class Recipe:
    rules: Rules
    groups: int
    """Groups to train on in a step."""
    prompts: int
    """Prompts to send for them: more, where a strategy tries prompts in waves."""
    selector: Selector
    temperature: Erpo | None
    reuse: ResponseReuse | None
    base_temperature: float

    @classmethod
    def of(
        cls,
        allocation: Allocation,
        groups: int,
        *,
        selector: Method | None = None,
        temperature: Method | None = None,
        reuse: Method | None = None,
        base_temperature: float = 1.0,
    ) -> Self:
        """Raises `SettingsError`, which names the field at fault."""
        rules = Rules.of(allocation)
        strategy, prompts = rules.strategy.for_groups(groups)
        return cls(
            replace(rules, strategy=strategy),
            groups,
            prompts,
            build("selector", selector or Method(name="shuffle"), SELECTORS),
            build("temperature", temperature, TEMPERATURES) if temperature else None,
            build("reuse", reuse, REUSES) if reuse else None,
            base_temperature,
        )

    def __post_init__(self) -> None:
        strategy = self.rules.strategy
        largest_group = self.rules.cost(self.prompts).largest_group
        if self.rules.filter and largest_group <= self.rules.filter.keep:
            cause = f"would change nothing, since no group has more than {largest_group} rollouts"
            raise refusal("filter.keep", cause)
        if self.reuse and strategy.drops_flat_groups:
            raise refusal("reuse", f"it mends all-wrong groups, which {strategy.name} drops")
        if self.reuse and isinstance(self.rules.advantage, Likelihood):
            raise refusal("reuse", "it only scores wrong rollouts, which likelihood leaves at 0")
        if self.reuse and isinstance(strategy, Budgeted) and strategy.budget:
            raise refusal("reuse", "it takes rollouts out of training, so no budget can be exact")
        if self.temperature and self.temperature.max_temperature <= self.base_temperature:
            cause = f"must be above the sampling temperature, {self.base_temperature}"
            raise refusal("temperature.max_temperature", cause)

    def resolved(self) -> dict[str, Method | None]:
        """The rules' methods, `selector`, `temperature` and `reuse`, with defaults filled in."""
        return self.rules.resolved() | {
            "selector": self.selector.as_method(),
            "temperature": self.temperature.as_method() if self.temperature else None,
            "reuse": self.reuse.as_method() if self.reuse else None,
        }
