"""The selectors, a module each."""

from vigor_core.selectors.dps import Dps
from vigor_core.selectors.greso import Greso
from vigor_core.selectors.prompt_replay import PromptReplay
from vigor_core.selectors.selector import Selector, Shuffle
from vigor_core.selectors.thompson import Thompson
from vigor_core.settings import by_name

SELECTORS: dict[str, type[Selector]] = by_name(Shuffle, Thompson, Greso, Dps, PromptReplay)
