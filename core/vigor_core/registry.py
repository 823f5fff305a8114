"""Strategies by name: the built-in ones, and those that installed packages offer."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from vigor_core.settings import refusal
from vigor_core.strategies import BUILT_IN
from vigor_core.strategy import Strategy

ENTRY_POINT_GROUP = "vigor.strategies"


class Registry(Mapping[str, type[Strategy]]):
    """A plugin is imported only when named, so a broken one harms no other strategy."""

    @cached_property
    def _plugins(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}

    def __contains__(self, name: object) -> bool:
        return name in BUILT_IN or name in self._plugins

    def __getitem__(self, name: str) -> type[Strategy]:
        return BUILT_IN[name] if name in BUILT_IN else _load(self._plugins[name])

    def __iter__(self) -> Iterator[str]:
        return iter({**BUILT_IN, **self._plugins})

    def __len__(self) -> int:
        return len({**BUILT_IN, **self._plugins})


def _load(point: EntryPoint) -> type[Strategy]:
    try:
        kind = point.load()
    except Exception as error:
        raise refusal(
            "strategy.name", f"cannot load the plugin {point.value}: {error!r}"
        ) from error
    is_strategy = isinstance(kind, type) and issubclass(kind, Strategy)
    if not is_strategy or getattr(kind, "name", None) != point.name:
        raise refusal(
            "strategy.name",
            f"the plugin {point.value} must be a vigor_core.Strategy whose name is {point.name!r}",
        )
    strategy: type[Strategy] = kind
    return strategy


STRATEGIES = Registry()
