"""What is derived from a batch's seed, its step and a prompt's id."""

import hashlib


def _digest(seed: int, step: int, prompt_id: str) -> bytes:
    return hashlib.sha256(f"{seed}:{step}:{prompt_id}".encode(errors="surrogatepass")).digest()


def tie_key(seed: int, step: int, prompt_id: str) -> int:
    """Ties between prompts go to the smaller key."""
    return int.from_bytes(_digest(seed, step, prompt_id)[:8])


def slot_seed(seed: int, step: int, prompt_id: str, index: int) -> int:
    """The sampling seed of one rollout. It is below 2**53, so it survives any JSON reader.

    A prompt's seeds are consecutive, as vLLM numbers the samples of a request with `n` above 1.
    """
    return (int.from_bytes(_digest(seed, step, prompt_id)[8:16]) >> 12) + index
