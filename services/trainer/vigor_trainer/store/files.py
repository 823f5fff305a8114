"""Writes that a kill, a power cut or a full disk cannot leave half done."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vigor_proto import VigorError

FORMAT = 1
"""The version of everything in a run folder. Raise it when an older reader would misread."""


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VigorError(f"cannot write {what}: {error.strerror or error}") from error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """A file to write, which takes `path`'s place once it is whole.

    Writers that may meet at one path give different names, so that they share no draft.
    """
    draft = draft_of(path.with_name(path.name + writer))
    with writing(path):
        try:
            yield draft
            _flush(draft)
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def flush_tree(folder: Path) -> None:
    with writing(folder):
        for path in (*folder.rglob("*"), folder):
            _flush(path)


def promote(folder: Path) -> None:
    """Gives a flushed draft its real name, in place of any folder that has it."""
    with writing(folder):
        remove_tree(folder)
        draft_of(folder).rename(folder)
        _flush(folder.parent)


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes `folder`'s place once it is whole."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
        flush_tree(draft)
        promote(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_tree(folder: Path) -> None:
    """Renames the folder first, so that a half-removed one is never taken for a whole one."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(hidden), ignore_errors=True)


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    replace_text(path, json.dumps({"format": FORMAT, **content}) + "\n")


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
        version = int(content.pop("format"))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise VigorError(f"{path} is missing or damaged ({error})") from None
    if version > FORMAT:
        raise VigorError(
            f"{path} has format {version}, and this vigor-rl reads up to {FORMAT}; upgrade it"
        )
    return content


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
