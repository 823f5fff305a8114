"""A hash of a function and of all that it uses, which is the same in every process.

A hash of its pickle would not be: that holds a cell's file name, line numbers, the order of sets,
and a random id for each class.
"""

import dis
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from vigor_rl._pickling import FunctionPickler, is_sent_by_value, own_file

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)
# Their state changes with every draw, and often with every start.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# Of a class's special attributes that are no methods, only these are the user's own words.
_DECLARED = ("__annotations__", "__pydantic_fields__")
_IS_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Unpicklable(Exception):
    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.variables: list[str] = []
        """The names that lead to the value, from the function inwards."""


class Fingerprinter:
    """Follows a function's globals and closure as the pickler will, and notes what it passes."""

    def __init__(self, pickler: FunctionPickler) -> None:
        self._pickler = pickler
        # By id, with the value itself, so that no other takes that id.
        self._digests: dict[int, tuple[Any, bytes]] = {}
        self.source_files: set[str] = set()
        """Of the functions that are sent by value."""
        self.module_values: dict[str, dict[str, Any]] = {}
        """The plain values in each of the user's own modules that a worker will import."""

    def fingerprint(self, function: Any) -> str:
        self._digests.clear()
        return self._digest(function).hex()[:12]

    def _digest(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
            text = value if isinstance(value, str | bytes) else _text_of(value)
            data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            return _hash([type(value).__name__.encode(), data])
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"itself"
            self._digests[id(value)] = value, _hash(self._parts(value))
        return self._digests[id(value)][1]

    def _parts(self, value: Any) -> Iterator[bytes]:
        yield type(value).__name__.encode()
        if type(value) in (list, tuple):
            yield from map(self._digest, value)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self._digest, value))
        elif type(value) is dict:
            yield from sorted(self._digest(k) + self._digest(v) for k, v in list(value.items()))
        elif isinstance(value, CodeType):
            self.source_files.add(value.co_filename)
            yield value.co_code + value.co_exceptiontable
            yield self._digest((value.co_consts, value.co_names, value.co_varnames))
        elif isinstance(value, ModuleType):
            yield from self._module(value)
        elif isinstance(value, FunctionType | type):
            yield from self._definition(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # A tensor's pickle holds its address in memory.
            flat = value.detach().to_dense().cpu().flatten().contiguous()
            yield f"{value.dtype}{value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
        elif not isinstance(value, _GENERATORS):
            yield from self._reduced(value)

    def _reduced(self, value: Any) -> Iterator[bytes]:
        try:
            reduction = self._pickler.reduction(value)
        except Exception as error:
            raise Unpicklable(error) from None
        if isinstance(reduction, str):  # The name of a global, such as a cached function.
            yield reduction.encode() + self._home(value)
        else:
            for part in reduction:
                yield self._digest(list(part) if isinstance(part, Iterator) else part)

    def _definition(self, value: FunctionType | type) -> Iterator[bytes]:
        if self._pickler.reducer_override(value) is NotImplemented:
            yield value.__qualname__.encode() + self._home(value)
        elif isinstance(value, FunctionType):
            defaults = value.__defaults__, value.__kwdefaults__
            yield self._digest((value.__code__, defaults, value.__annotations__, vars(value)))
            yield from self._named(_variables_of(value))
        elif not value.__flags__ & _IS_DEFINED_IN_PYTHON:
            yield value.__name__.encode()
        else:
            yield self._digest((value.__name__, value.__bases__))
            yield from self._named({k: v for k, v in vars(value).items() if _is_declared(k, v)})

    def _home(self, value: Any) -> bytes:
        """A function that is sent by name changes with its module, if that is the user's own."""
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        return self._digest(module) if _is_imported_by_workers(module) else b""

    def _module(self, module: ModuleType) -> Iterator[bytes]:
        yield module.__name__.encode()
        members = {k: v for k, v in list(vars(module).items()) if not k.startswith("__")}
        if is_sent_by_value(module):
            yield from self._named(members)
        elif file := own_file(module):
            values = {k: v for k, v in members.items() if not k.startswith("_") and _is_plain(v)}
            self.module_values[module.__name__] = values
            yield (file.read_bytes() if file.is_file() else b"") + self._digest(values)
            for member in members.values():
                if isinstance(member, FunctionType | type):
                    yield self._home(member)
                elif _is_imported_by_workers(member):
                    yield self._digest(member)

    def _named(self, variables: dict[str, Any]) -> Iterator[bytes]:
        for name in sorted(variables):
            try:
                yield name.encode() + self._digest(variables[name])
            except Unpicklable as error:
                error.variables.insert(0, name)
                raise


def _is_imported_by_workers(module: Any) -> bool:
    return bool(own_file(module)) and not is_sent_by_value(module)


def _hash(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


def _text_of(number: Any) -> str:
    return hex(number) if isinstance(number, int) else repr(number)


def _variables_of(function: FunctionType) -> dict[str, Any]:
    names = _global_names(function.__code__) & function.__globals__.keys()
    variables = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The enclosing function has not set it yet.
            continue
    return variables


def _global_names(code: CodeType) -> set[str]:
    """`co_names` would also give attributes, which may share the name of an unrelated global."""
    names = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return names.union(*inner)


def _is_declared(name: str, member: Any) -> bool:
    if name.startswith("__") and name.endswith("__"):
        return name in _DECLARED or isinstance(member, FunctionType)
    return name != "_abc_impl"


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in _CONTAINERS:
        return depth < 8 and all(_is_plain(each, depth + 1) for each in value)
    return type(value) in _SCALARS or isinstance(value, PurePath)
