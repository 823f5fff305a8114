"""Checks rollouts that pushes have cut against the real models of their versions."""

import pytest
import torch


@torch.no_grad()
def assert_true_to_its_versions(rollout, prompt, model_of, tokenizer, sampling):
    """Returns the largest gap between its logprobs and those of `model_of(a span's version)`."""
    tokens, start, gap = torch.tensor(prompt + rollout.token_ids), len(prompt), 0
    for span in rollout.spans:
        end = start + len(span.token_ids)
        logits = model_of(span.policy_version)(tokens[None, :end]).logits[0, start - 1 : -1]
        logprobs = (logits / sampling["temperature"]).log_softmax(-1)
        expected = logprobs.gather(1, tokens[start:end, None])[:, 0]
        assert list(span.logprobs) == pytest.approx(expected.tolist(), abs=1e-3)
        gap = max(gap, (expected - torch.tensor(span.logprobs)).abs().max().item())
        start = end
    versions = [span.policy_version for span in rollout.spans]
    assert versions == sorted(set(versions))

    *body, last = rollout.token_ids
    said, stops = tokenizer.decode(body), sampling["stop"]
    assert tokenizer.eos_token_id not in body and not any(stop in said for stop in stops)
    if last != tokenizer.eos_token_id:
        said = tokenizer.decode(rollout.token_ids)
    has_stopped = last == tokenizer.eos_token_id or said.endswith(tuple(stops))
    assert rollout.finish_reason == ("stop" if has_stopped else "length")
    assert has_stopped or rollout.length == sampling["max_tokens"]
    # vLLM and SGLang leave out bytes that are no whole character yet when a rollout ends.
    assert rollout.text == said or len(versions) == 1
    return gap
