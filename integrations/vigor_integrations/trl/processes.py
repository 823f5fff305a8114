"""Only TRL's main process talks to the allocator; the others hear what came of it."""

from collections.abc import Callable
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list

from vigor_proto import VigorError

T = TypeVar("T")


def tell(message: Any) -> None:
    broadcast_object_list([message, None])


def listen() -> Any:
    message, failure = broadcast_object_list([None, None])
    if failure is not None:
        raise VigorError(failure)
    return message


def lead(work: Callable[[], T]) -> T:
    """Does the work, and tells the others its result or its failure."""
    try:
        result = work()
    except VigorError as error:
        broadcast_object_list([None, str(error)])
        raise
    tell(result)
    return result
