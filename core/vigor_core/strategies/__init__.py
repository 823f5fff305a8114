"""The built-in strategies, a module each."""

from vigor_core.settings import by_name
from vigor_core.strategies.ar3po import Ar3po
from vigor_core.strategies.band import Band
from vigor_core.strategies.collect import Collect
from vigor_core.strategies.dapo import Dapo
from vigor_core.strategies.knapsack import Knapsack
from vigor_core.strategies.pilot_commit import PilotCommit
from vigor_core.strategies.reinforce_ada import ReinforceAda
from vigor_core.strategies.uniform import Uniform
from vigor_core.strategies.until_correct import UntilCorrect
from vigor_core.strategies.vigor import Vigor
from vigor_core.strategies.vip import Vip
from vigor_core.strategies.xrpo import Xrpo
from vigor_core.strategy import Strategy

FOR_TRAINING: dict[str, type[Strategy]] = by_name(
    Uniform, Vigor, Dapo, ReinforceAda, Ar3po, Xrpo, PilotCommit, Vip, Knapsack, UntilCorrect
)
BUILT_IN = FOR_TRAINING | by_name(Band, Collect)
