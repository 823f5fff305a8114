"""Methods that use a prompt's earlier visits: ERPO's temperature and AR3PO's response reuse."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from vigor_core.settings import Settings, by_name
from vigor_proto.batches import Temperature


class Erpo(Settings):
    """ERPO (arXiv 2511.04800): a prompt that came back all correct is sampled hotter.

    Only the paper's abstract was at hand, so the formula and its constants are ours.
    """

    name: ClassVar[str] = "erpo"

    increase: Temperature = 0.02
    """Added to the temperature for each all-correct visit."""
    max_temperature: Temperature = 1.2
    """The temperature rises no further than this."""

    def temperature(self, base: float, solved_visits: int) -> float:
        return max(base, min(base + self.increase * solved_visits, self.max_temperature))


class ResponseReuse(Settings):
    """AR3PO (arXiv 2509.25808): a group with no correct rollout borrows an earlier one.

    The borrowed response counts towards the advantages and gets no gradient, so its reward is all
    that has to be stored.
    """

    name: ClassVar[str] = "ar3po"

    keep: int = Field(4, ge=1, le=64)
    """Correct responses remembered for each prompt."""

    def remembered(self, stored: Sequence[float], fresh: Sequence[float]) -> list[float]:
        return [*stored, *fresh][-self.keep :]


TEMPERATURES = by_name(Erpo)
REUSES = by_name(ResponseReuse)
