"""Compares a config with services that it did not start, so that no setting is dropped unseen."""

import os
from collections.abc import Sequence

from vigor_proto import Engine
from vigor_trainer.config import Config
from vigor_trainer.config.agent import PYTHON_TOOL
from vigor_trainer.model_checks import model_context

PREPARED = "VIGOR_PREPARED"
"""Compose and the chart list in this variable the sections that they start services from."""

# Keys that only shape how a service is started, and that cannot be read back from it.
_LAUNCH_KEYS = {
    "engine": ("python", "gpus", "memory_fraction", "args", "env"),
    "verifier": ("workers", "plugins", "args"),
    "allocator": ("redis", "namespace", "lookahead", "args"),
    "judge": ("url", "model", "concurrency", "options"),
}


def is_prepared(section: str) -> bool:
    return section in os.environ.get(PREPARED, "").split(",")


def why_too_short(config: Config, engine: Engine) -> str | None:
    """The allocator cuts each completion to what the engine's context leaves."""
    has, wanted = engine.context_length, config.engine.context_length
    if has and wanted and has < wanted:
        asked, remedy = f"engine.context_length is {wanted}", "engine.context_length"
    elif has and not wanted and has <= config.sampling.max_tokens and _is_cut(config, has):
        asked, remedy = f"sampling.max_tokens is {config.sampling.max_tokens}", "that"
    else:
        return None
    return (
        f"{asked}, but the engine {engine.url} has a context of {has} tokens, and would cut "
        f"completions short; start it with a longer one (--max-model-len for vLLM, else "
        f"--context-length), or lower {remedy}"
    )


def unmet_settings(config: Config, engines: Sequence[Engine]) -> list[str]:
    """A warning for each way in which the services may differ from what the config says."""
    warnings = _context_warnings(config, engines)
    if not (config.starts_engines or is_prepared("engine")):
        warnings += _pool_warnings(config, engines)
    if keys := _unapplied_keys(config):
        warnings.append(
            f"{', '.join(keys)} cannot apply to a service that is given by URL; start that "
            "service with the same settings, or leave its URL out"
        )
    return warnings


def _is_cut(config: Config, context: int) -> bool:
    return context < (model_context(config.model.name) or 0)


def _context_warnings(config: Config, engines: Sequence[Engine]) -> list[str]:
    has = min(filter(None, (engine.context_length for engine in engines)), default=None)
    wanted, prompt = config.engine.context_length, config.data.max_prompt_tokens
    longest = prompt and prompt + config.sampling.max_tokens
    if has and wanted and has > wanted and (not longest or longest > wanted):
        return [f"engine.context_length is {wanted}, but the engines allow {has} tokens"]
    if has and not wanted and longest and longest > has and _is_cut(config, has):
        return [
            f"data.max_prompt_tokens and sampling.max_tokens add up to {longest}, but the engines' "
            f"context is {has}, so the completions of long prompts are cut short"
        ]
    return []


def _pool_warnings(config: Config, engines: Sequence[Engine]) -> list[str]:
    found: dict[str, set[object]] = {
        "kind": {engine.kind for engine in engines},
        "replicas": {len(engines)},
        "tensor_parallel": {engine.workers for engine in engines},
    }
    return [
        f"engine.{key} is {getattr(config.engine, key)}, but the running engines have {other}"
        for key in _changed_keys(config, "engine", tuple(found))
        for other in found[key] - {None, getattr(config.engine, key)}
    ]


def _unapplied_keys(config: Config) -> list[str]:
    is_given = {
        "engine": config.engine.url,
        "verifier": config.verifier.url,
        "judge": config.verifier.url,
    }
    keys = [
        f"{section}.{key}"
        for section, names in _LAUNCH_KEYS.items()
        if (config.allocator.url or is_given.get(section)) and not is_prepared(section)
        for key in _changed_keys(config, section, names)
    ]
    unused = [f"{name}.url" for name in ("engine", "verifier") if is_given[name]]
    if config.agent and PYTHON_TOOL in config.agent.tools:
        unused = [key for key in unused if key != "verifier.url"]  # The agents service calls it.
    return keys + unused if config.allocator.url else keys


def _changed_keys(config: Config, section: str, names: tuple[str, ...]) -> list[str]:
    changed = getattr(config, section).model_dump(exclude_defaults=True)
    return [name for name in names if name in changed]
