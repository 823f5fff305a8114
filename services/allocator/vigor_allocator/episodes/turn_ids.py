"""A turn's id is `KEY-DIGEST`: a hash of what was asked, and one of the tokens that were sampled.

The journal stores a turn under its key, so that asking again finds it. If Redis loses a turn in a
failover, it may be sampled again with other tokens. The digest then keeps the turns and the result
that followed the old tokens from being joined to the new ones.
"""

import hashlib

from vigor_allocator.journal import records
from vigor_allocator.journal.episodes import turn_blob
from vigor_allocator.journal.records import StoredTurn
from vigor_proto.episodes import TurnRequest
from vigor_proto.rollout import Trajectory


def turn_key(asked: TurnRequest, context: bytes) -> str:
    how = [asked.parent, asked.repeat, asked.max_tokens, asked.stop, asked.stop_token_ids]
    return hashlib.sha256(records.encode([context, *how])).hexdigest()[:24]


def id_of_turn(key: str, reply: Trajectory) -> str:
    return f"{key}-{hashlib.sha256(records.pack_tokens(reply.token_ids)).hexdigest()[:12]}"


def blob_of_turn(episode: str, turn_id: str) -> str:
    return turn_blob(episode, turn_id.partition("-")[0])


def read_turn(turn_id: str, blob: bytes | None) -> tuple[StoredTurn, Trajectory] | None:
    """The turn and its reply. None if the blob is missing, or holds other tokens."""
    if blob is None:
        return None
    turn = records.decode(blob, type=StoredTurn)
    reply = records.decode_trajectory(turn.reply)
    return (turn, reply) if id_of_turn(turn_id.partition("-")[0], reply) == turn_id else None
