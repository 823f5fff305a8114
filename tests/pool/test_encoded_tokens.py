import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens


@given(st.lists(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=6), max_size=4))
@example([[-(2**31)] * 6])
def test_appended_tokens_read_like_one_list(parts):
    tokens, whole = EncodedTokens(), []
    for part in parts:
        tokens, whole = tokens.plus(part), whole + part
    assert (tokens.tolist(), len(tokens)) == (whole, len(whole))
    assert (tokens.lowest, tokens.highest) == (min([0, *whole]), max([0, *whole]))
    assert [tokens.last(count) for count in (1, 4)] == [whole[-1:], whole[-4:]]
    assert msgspec.json.encode({"prompt": tokens.in_body()}) == msgspec.json.encode(
        {"prompt": whole}
    )
