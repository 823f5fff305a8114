import zlib


def checksum(prompt: str, completions: list[str], data: object) -> list[float]:
    """Repeatable, and too hard to learn, so that every step has a gradient."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
