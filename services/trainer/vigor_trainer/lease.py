"""A launch's claim on the allocator's pool, which serves one run at a time."""

import hashlib
import re
import secrets

from vigor_client import Client
from vigor_trainer.store.folder import RunFolder


def begin_run(client: Client, folder: RunFolder) -> str:
    """Returns this launch's name, or raises if another run is alive. Hold the folder's lock."""
    # The folder's name tells others whose run it is, in the characters that a batch id allows.
    name = re.sub(r"[^A-Za-z0-9_]+", "_", folder.path.resolve().name)[:64]
    # New for each launch, so that the allocator accepts a resume from an older version.
    run = f"{name or 'run'}-{secrets.token_hex(6)}"
    owner = None
    if record := folder.record():
        # The lock shows that the folder's last launch is dead, so its lease need not be waited for.
        # The path tells a copy of the folder from the original.
        owner = hashlib.sha256(record.folder_id.encode() + bytes(folder.path.resolve())).hexdigest()
    client.begin_run(run, owner)
    return run
