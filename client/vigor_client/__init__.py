"""The SDK of the allocator. The types that it takes and returns are in `vigor_proto`."""

from vigor_client._async import AsyncClient, AsyncGroupStream
from vigor_client._reader import BatchResult
from vigor_client._sync import Client, GroupStream
from vigor_client.errors import AllocatorError, BatchFailed, BatchRestarted

__all__ = [
    "AllocatorError",
    "AsyncClient",
    "AsyncGroupStream",
    "BatchFailed",
    "BatchRestarted",
    "BatchResult",
    "Client",
    "GroupStream",
]
