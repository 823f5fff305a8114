"""The built-in strategies, a module each."""

from vigor_core.settings import by_name
from vigor_core.strategies.dapo import Dapo
from vigor_core.strategies.reinforce_ada import ReinforceAda
from vigor_core.strategies.uniform import Uniform
from vigor_core.strategies.vigor import Vigor
from vigor_core.strategy import Strategy

BUILT_IN: dict[str, type[Strategy]] = by_name(Uniform, Vigor, Dapo, ReinforceAda)
