"""Which keys a config takes, and their types, as its models declare them."""

from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vigor_core.advantages import ADVANTAGES
from vigor_core.filters import FILTERS
from vigor_core.revisits import REUSES, TEMPERATURES
from vigor_core.selectors import SELECTORS
from vigor_core.strategies import BUILT_IN
from vigor_trainer.config.rewards import RewardConfig
from vigor_trainer.config.schema import Config

METHODS: dict[str, Mapping[str, type[BaseModel]]] = {
    "selector": SELECTORS,
    "strategy": BUILT_IN,
    "filter": FILTERS,
    "advantage": ADVANTAGES,
    "temperature": TEMPERATURES,
    "reuse": REUSES,
}
"""The sections whose `name` decides their other keys, and the shipped methods of each."""


def types_at(key: Sequence[Any]) -> set[Any]:
    """The types that a key may have, apart from None. Empty for an unknown key."""
    types: set[Any] = {Config}
    if len(key) > 1 and key[0] == "rewards":  # Its sections have the user's own names.
        types, key = {RewardConfig}, key[2:]
    for part in key:
        fields = _fields_of(types)
        if part not in fields:
            return set()
        annotation = fields[part].annotation
        is_union = get_origin(annotation) in (Union, UnionType)
        options = get_args(annotation) if is_union else (annotation,)
        types = {get_origin(option) or option for option in options} - {type(None)}
    return types


def fields_at(key: Sequence[Any]) -> dict[str, FieldInfo]:
    """The keys of a section. Empty for anything else."""
    return _fields_of(types_at(key))


def _fields_of(types: set[Any]) -> dict[str, FieldInfo]:
    models = [kind for kind in types if isinstance(kind, type) and issubclass(kind, BaseModel)]
    return {name: field for model in models for name, field in model.model_fields.items()}
