"""How every adapter turns down a version or a setting."""

from collections.abc import Iterable
from importlib import metadata

from vigor_proto import VigorError


def require_version(package: str, minor: str) -> None:
    """Adapters lean on private methods, which the stacks change between minor versions."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        found = "none"
    if not f"{found}.".startswith(f"{minor}."):
        raise VigorError(f"this adapter supports {package} {minor}, and found {found}")


def refuse(adapter: str, causes: Iterable[str]) -> None:
    """Names every cause at once, since each start of a stack takes minutes."""
    if listed := "; ".join(causes):
        raise VigorError(f"{adapter} cannot train with these: {listed}")
