"""cloudpickle, taught what scripts and notebooks commonly hold.

It sends what the script or the notebook defines by value, and what a module defines by name.
"""

import contextlib
import functools
import marshal
import os
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinMethodType, CodeType, MethodType, ModuleType
from typing import Any

import cloudpickle

from vigor_trainer.store.rewards import file_of_module

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED_FUNCTION = type(functools.cache(print))
_SHARED_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
# cloudpickle has one list of the modules to send by value, for all threads.
_REGISTRY_LOCK = threading.Lock()


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, and a traceback would then show no source.
            return marshal.loads, (marshal.dumps(value),)
        if value is os.environ:
            return getattr, (os, "environ")
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if type(value) is _CACHED_FUNCTION and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, MethodType | BuiltinMethodType) and (
            value.__self__ is _SHARED_GENERATOR
        ):
            # As after `from random import choice`. With a copy, every worker would draw the same.
            return getattr, (random, value.__name__)
        return super().reducer_override(value)

    def reduction(self, value: Any) -> Any:
        """What pickle will write for a value that is no plain function, class or container."""
        if (own := self.reducer_override(value)) is not NotImplemented:
            return own
        if reduce := self.dispatch_table.get(type(value)):
            return reduce(value)
        return value.__reduce_ex__(4)  # Protocol 5 may give buffers, which have no reduction.


def own_file(module: Any) -> Path | None:
    """The source of a module that is the user's own, and not an installed library's."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_STANDARD_LIBRARY):
        return None
    is_installed = "site-packages" in file or "dist-packages" in file
    return None if is_installed or module.__name__.startswith("vigor_") else Path(file)


def is_sent_by_value(module: ModuleType) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    name = module.__name__
    is_registered = any(f"{name}.".startswith(f"{each}.") for each in registered)
    return is_registered or name == "__main__" or name not in sys.modules


@contextlib.contextmanager
def sending_unimportable_modules() -> Iterator[None]:
    """Sends by value the modules that a worker could not find, or must not run a second time."""
    with _REGISTRY_LOCK, contextlib.ExitStack() as stack:
        for module in list(sys.modules.values()):
            if (file := own_file(module)) and not is_sent_by_value(module):
                found = file_of_module(module.__name__)
                if _is_being_imported(module) or not found or found.resolve() != file.resolve():
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_importable(cached: Any) -> bool:
    owner: Any = sys.modules.get(cached.__module__)
    if owner is None or is_sent_by_value(owner):
        return False
    for name in cached.__qualname__.split("."):
        owner = getattr(owner, name, None)
    return owner is cached


def _is_being_imported(module: ModuleType) -> bool:
    """Then it is that module's top level which is calling `train`."""
    return getattr(module.__spec__, "_initializing", False)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
