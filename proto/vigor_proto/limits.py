"""Limits that are part of the wire contract."""

MAX_PROMPTS = 65_536
MAX_ROLLOUTS_PER_PROMPT = 4_096
MAX_ROLLOUTS_PER_BATCH = 1_048_576
MAX_SEQUENCE_TOKENS = 1_048_576
MAX_STOP_STRINGS = 16
MAX_DEADLINE_S = 7 * 24 * 3600

MAX_VERIFY_ITEMS = 4_096
LARGEST_INLINE_TESTS = 16 * 1024
MAX_TEST_CASES = 10_000

MAX_JSON_DEPTH = 64

# A client must drop an idle connection before the server does, or a reuse races with the close.
# vLLM and SGLang close theirs after 5 s.
CLIENT_KEEP_ALIVE_S = 2.0
SERVER_KEEP_ALIVE_S = 75

READ_TIMEOUT_HEADER = "x-stainless-read-timeout"
"""How many seconds of silence a caller accepts. OpenAI's and Anthropic's clients send it."""
