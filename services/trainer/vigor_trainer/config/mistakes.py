"""Says what is wrong with a config in the words of TOML, and what was probably meant."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from vigor_core import SettingsError
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.tasks import CodeTask, MathTask
from vigor_trainer.config.foreign_keys import FOREIGN_KEYS
from vigor_trainer.config.keys import METHODS, fields_at
from vigor_trainer.config.schema import DEFAULT_METHODS, OPTIONAL_METHODS, Config
from vigor_trainer.data.config import TEST_SETTINGS

Key = tuple[str | int, ...]
Fault = Mapping[str, Any]

_MOST_KEYS_OF_A_TABLE = 5
_DEEPEST_KEY = 8
_PAGE = "docs/from-trl-or-verl.md"
_WHOLE_DISTRIBUTION = "training samples from the model's whole distribution, so leave it out"
# Settings of other trainers that have no counterpart here.
_ABSENT = {
    **dict.fromkeys(("top_k", "min_p", "repetition_penalty"), _WHOLE_DISTRIBUTION),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _WHOLE_DISTRIBUTION),
    **dict.fromkeys(
        ("entropy_coef", "entropy_coeff", "entropy_bonus"),
        "there is no entropy bonus; loss.kl keeps the model near its start",
    ),
    "lora_dropout": "dropout is always off, so leave it out",
}
# The names of vLLM, transformers, PEFT and verl.
_SYNONYMS = {
    "n": "strategy.rollouts",
    "max_new_tokens": "sampling.max_tokens",
    "batch_size": "batch.prompts",
    "r": "trainer.lora.rank",
    "lora_rank": "trainer.lora.rank",
    "lora_alpha": "trainer.lora.alpha",
    "target_modules": "trainer.lora.targets",
}
# What to add to a key of ours that is no plain replacement for another trainer's.
_CAVEATS = {
    "strategy.rollouts": ', with strategy.name = "uniform"',
    "trainer.micro_batch_tokens": ", which counts tokens; batch.prompts sets the size of a batch",
}
_KINDS_OF_VALUE = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "a text in quotes",
    "path": "a path in quotes",
    "list": "a list in brackets",
    "tuple": "a list in brackets",
}
_FOR_DAPO = 'DAPO is strategy.name = "dapo" with loss.clip_high = 0.28 and loss.weighting = "token"'
_MEANT_BY_NAME = {
    ("loss", "grpo"): 'GRPO\'s loss is "clipped", the default',
    ("loss", "ppo"): 'PPO\'s loss is "clipped", the default',
    ("loss", "dapo"): _FOR_DAPO,
    ("advantage", "dapo"): _FOR_DAPO,
}
_TASK_KEYS = sorted(
    {*MathTask.model_fields, *CodeTask.model_fields, *TEST_SETTINGS, "partial_credit"}
    - {"answer", "tests"}
)


def explain(error: ValidationError, sections: Mapping[str, Any]) -> str:
    """`sections` is what failed to be a `Config`."""
    causes = (cause for fault in error.errors() for cause in _causes(fault, sections))
    return describe_faults(field_faults([{"loc": key, "msg": cause} for key, cause in causes]))


def _causes(fault: Fault, sections: Mapping[str, Any]) -> Iterator[tuple[Key, str]]:
    key, given = fault["loc"], fault["input"]
    if isinstance(error := fault.get("ctx", {}).get("error"), SettingsError):
        for each in error.faults:
            key = tuple(each.field.split("."))
            yield key, "; ".join(filter(None, [each.cause, _method_hint(key, sections)]))
    elif fault["type"] == "extra_forbidden":
        # One of verl's keys is known only by its whole path.
        whole = [inner for inner in _keys_within(key, given) if _dotted(inner) in FOREIGN_KEYS]
        for unknown in whole[:_MOST_KEYS_OF_A_TABLE] or [key]:
            yield unknown, f"unknown key; {_key_hint(unknown) or _keys_here(unknown)}"
    elif fault["type"] == "missing":
        yield _missing(key)
    elif key[-1:] == ("[key]",):
        yield key[:-1], f"the name {_in_toml_words(fault)}"
    elif fault["type"] in ("model_type", "dict_type"):
        table = f"must be a section, [{_dotted(key)}], with its keys below it"
        is_a_name = isinstance(given, str) and "name" in fields_at(key)
        meant = f"{_dotted(key)}.name" if is_a_name else FOREIGN_KEYS.get(_dotted(key))
        yield key, f"{table}; did you mean {meant}?" if meant else table
    elif key == ("data", "task", "type"):
        yield key, 'must be "math", "code", "custom", "judge", "episode" or "none"'
    elif key and isinstance(key[-1], int) and fault["type"] != "value_error":
        yield key[:-1], f"each item {_in_toml_words(fault)}"
    else:
        hint = _name_hint(str(key[0]), given) if key[1:] == ("name",) else None
        yield key, "; ".join(filter(None, [_in_toml_words(fault), hint]))


def _in_toml_words(fault: Fault) -> str:
    kind = _KINDS_OF_VALUE.get(fault["type"].partition("_")[0])
    if kind and fault["type"].endswith(("_type", "_parsing", "_from_float")):
        cause = f"must be {kind}"
    else:
        cause, is_of_the_value = re.subn("^Input should be", "must be", fault["msg"])
        if not is_of_the_value:
            return cause
    given = fault["input"]
    if isinstance(given, dict | list):
        return f"{cause}, not a {'table' if isinstance(given, dict) else 'list'}"
    return f"{cause}, not {json.dumps(given, default=str):.60}"


def _missing(key: Key) -> tuple[Key, str]:
    if isinstance(key[-1], int):
        return key[:-1], "the list is too short"
    required = [name for name, field in fields_at(key).items() if field.is_required()]
    return (*key, *required[:1]), "this is required"


def _keys_within(key: Key, value: Any) -> Iterator[Key]:
    if not isinstance(value, dict) or len(key) > _DEEPEST_KEY:
        yield key
        return
    for name, inner in value.items():
        yield from _keys_within((*key, name), inner)


def _key_hint(key: Key) -> str | None:
    name = str(key[-1])
    if name in _ABSENT:
        return _ABSENT[name]
    if _dotted(key) not in FOREIGN_KEYS and key[0] != "rewards" and key[:2] != ("data", "task"):
        for section in Config.model_fields:
            if name in fields_at([section]):
                return f"did you mean {section}.{name}?"
    if name in _SYNONYMS and _dotted(key) not in FOREIGN_KEYS:
        return f"did you mean {_with_its_caveat(_SYNONYMS[name])}?"
    if ours := FOREIGN_KEYS.get(_dotted(key)) or _by_last_part(name):
        return f"the nearest of ours is {_with_its_caveat(ours)} (see {_PAGE})"
    if close := difflib.get_close_matches(name, _siblings(key), n=1):
        return f"did you mean {_dotted((*key[:-1], close[0]))}?"
    return None


def _by_last_part(name: str) -> str | None:
    """A short last part, such as verl's `n` or `path`, is too common to tell by."""
    ends = (ours for theirs, ours in FOREIGN_KEYS.items() if theirs.rpartition(".")[2] == name)
    return FOREIGN_KEYS.get(name) or (next(ends, None) if "_" in name else None)


def _with_its_caveat(key: str) -> str:
    return key + _CAVEATS.get(key, "")


def _siblings(key: Key) -> list[str]:
    return _TASK_KEYS if key[:-1] == ("data", "task") else list(fields_at(key[:-1]))


def _keys_here(key: Key) -> str:
    if len(key) == 1:
        return f"the sections are {', '.join(Config.model_fields)}"
    return f"the keys here are {', '.join(_siblings(key))}"


def _method_hint(key: Sequence[str], sections: Mapping[str, Any]) -> str | None:
    table = sections.get(key[0])
    if len(key) != 2 or key[0] not in METHODS or not isinstance(table, dict):
        return None
    if key[1] == "name":
        return _name_hint(key[0], table.get("name"))
    kinds = METHODS[key[0]]
    own = kinds.get(table.get("name", (DEFAULT_METHODS | OPTIONAL_METHODS)[key[0]]))
    if key[1] not in table or own is None or key[1] in own.model_fields:
        return None
    if others := [name for name, kind in kinds.items() if key[1] in kind.model_fields]:
        return f'{key[1]} is for a method such as {key[0]}.name = "{others[0]}"'
    return _key_hint(tuple(key))


def _name_hint(section: str, name: object) -> str | None:
    """For a method that is named in the wrong section."""
    if not isinstance(name, str) or (section, name) == ("strategy", "grpo"):
        return None  # `build` explains that one, for requests too.
    if (section, name) in _MEANT_BY_NAME:
        return _MEANT_BY_NAME[section, name]
    homes = [other for other, kinds in METHODS.items() if name in kinds]
    homes += ["loss"] * (name in ("gspo", "cispo"))
    is_elsewhere = homes and section not in homes
    return f'did you mean {homes[0]}.name = "{name}"?' if is_elsewhere else None


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
