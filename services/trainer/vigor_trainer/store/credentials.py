"""Takes passwords and keys out of what a run folder holds, since run folders get shared."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"(KEY|SECRET|PASSWORD|TOKEN)$", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"//.*@")
_SECRET_PARAMETER = re.compile(
    r"""(?<=[?&])[\w-]*(KEY|SECRET|PASSWORD|TOKEN)=[^&"]*&?""", re.IGNORECASE
)
# In capitals only, since an option such as `pad_token=…` is no secret.
_SECRET_VARIABLE = re.compile(r"^([A-Z\d_]*(?:KEY|SECRET|PASSWORD|TOKEN)=).*", re.DOTALL)
_SERVICES = ("engine", "allocator", "verifier", "judge", "agent")
_ADDRESSES = ("url", "redis", "environment")


def settings_without_credentials(sections: Mapping[str, Any]) -> dict[str, Any]:
    """For a config as a run stores it, of any release."""
    sections = copy.deepcopy(dict(sections))
    for service in (sections[name] for name in _SERVICES if name in sections):
        for key, value in service.items():
            if key in _ADDRESSES:
                service[key] = _bare(value) if isinstance(value, str) else [*map(_bare, value)]
            elif key in ("args", "command"):
                service[key] = list(_without_secret_flags(value))
            elif key == "env":
                service[key] = {k: _bare(v) for k, v in value.items() if not _SECRET_NAME.search(k)}
            elif key == "options":
                value.pop("api_key", None)
    return sections


def text_without_credentials(text: str) -> str:
    """For a message that may quote URLs."""
    return re.sub(r"\S+", lambda word: _bare(word[0]), text)


def _bare(text: str) -> str:
    """Without the login and the secret parameters of a URL, if it holds one."""
    if "//" not in text:
        return text
    text, removed = _SECRET_PARAMETER.subn("", text)
    return _USER_AND_PASSWORD.sub("//", text.rstrip("?&") if removed else text)


def _without_secret_flags(arguments: list[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        flag, joined, _ = argument.partition("=")
        if not (flag.startswith("--") and _SECRET_NAME.search(flag)):
            yield _SECRET_VARIABLE.sub(r"\1", _bare(argument))
        elif not joined:
            next(remaining, None)
