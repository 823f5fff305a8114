"""Pure decisions: strategies, selectors, filters and advantages."""

from vigor_core.advantages import is_mixed
from vigor_core.keys import slot_seed
from vigor_core.planning import plan
from vigor_core.replay import ClosedGroup, Replay, Slot
from vigor_core.rules import Rules
from vigor_core.settings import SettingsError
from vigor_core.strategy import Cost, Round, Strategy
from vigor_core.tally import Tally

__all__ = [
    "ClosedGroup",
    "Cost",
    "Replay",
    "Round",
    "Rules",
    "SettingsError",
    "Slot",
    "Strategy",
    "Tally",
    "is_mixed",
    "plan",
    "slot_seed",
]
