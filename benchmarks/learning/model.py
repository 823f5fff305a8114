"""A two-layer causal transformer over the ten digits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DIGITS = 10
PROMPT_TOKENS = 4
ANSWER_TOKENS = 3
_WIDTH = 32
_HEADS = 2


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.up = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.down = nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor, wanted: int) -> Tensor:
        """Only the last `wanted` positions are worked out past the attention."""
        rows, length, _ = x.shape
        q, k, v = self.qkv(_norm(x)).view(rows, length, 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x[:, -wanted:] + self.mix(attended[:, :, -wanted:].transpose(1, 2).flatten(2))
        return x + self.down(functional.silu(self.up(_norm(x))))  # type: ignore[no-any-return]


def _norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, (_WIDTH,))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(DIGITS, _WIDTH)
        self.positions = nn.Parameter(torch.randn(PROMPT_TOKENS + ANSWER_TOKENS - 1, _WIDTH))
        self.first, self.second = _Block(), _Block()
        self.head = nn.Linear(_WIDTH, DIGITS)

    def forward(self, tokens: Tensor, wanted: int = ANSWER_TOKENS) -> Tensor:
        """Log-probabilities of the digit after each of the last `wanted` tokens."""
        length = tokens.shape[1]
        x = self.first(self.tokens(tokens) + self.positions[:length], length)
        logits: Tensor = self.head(_norm(self.second(x, wanted)))
        return logits.log_softmax(-1)


def answer_logprobs(policy: Policy, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of a prompt and an answer: each answer token's logprob, and its distribution."""
    distributions = policy(rows[:, :-1])
    return distributions.gather(2, rows[:, PROMPT_TOKENS:, None])[..., 0], distributions
