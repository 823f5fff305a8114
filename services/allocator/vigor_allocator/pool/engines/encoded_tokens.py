"""A prompt's token ids, kept as the JSON in which an engine gets them.

Each turn of an episode sends its whole history again. In this form the history is only copied, and
just the new tokens are encoded and checked. It also takes a sixth of the memory of a list.
"""

import msgspec


class EncodedTokens(msgspec.Struct, frozen=True, gc=False):
    json: bytes = b"[]"
    length: int = 0
    lowest: int = 0
    highest: int = 0
    """No id lies outside these two."""

    @classmethod
    def of(cls, token_ids: list[int]) -> "EncodedTokens":
        return cls().plus(token_ids)

    def __len__(self) -> int:
        return self.length

    def plus(self, token_ids: list[int]) -> "EncodedTokens":
        if not token_ids:
            return self
        json = msgspec.json.encode(token_ids)
        if self.length:
            json = b",".join([memoryview(self.json)[:-1], json[1:]])
        lowest, highest = min(self.lowest, *token_ids), max(self.highest, *token_ids)
        return EncodedTokens(json, self.length + len(token_ids), lowest, highest)

    def last(self, count: int) -> list[int]:
        """Decodes only the end. An id and its comma take at most 12 bytes."""
        ids = self.json[-12 * count - 1 :].strip(b"[]").split(b",")
        return [int(each) for each in ids[-count:] if each]

    def tolist(self) -> list[int]:
        return msgspec.json.decode(self.json, type=list[int])

    def in_body(self) -> msgspec.Raw:
        return msgspec.Raw(self.json)
