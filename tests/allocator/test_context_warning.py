import pytest

from tests.support.allocators import batch_of


@pytest.mark.parametrize(("max_tokens", "is_cut"), [(8, False), (100_000, True)])
async def test_a_batch_says_when_the_context_cuts_max_tokens(api, max_tokens, is_cut):
    accepted = await api.submit(batch_of(1, sampling={"max_tokens": max_tokens}))
    _, end = await api.read(accepted["id"])
    assert any("less room than sampling.max_tokens" in text for text in end["warnings"]) == is_cut
