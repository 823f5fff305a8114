"""An agents service for the simulated engines."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.processes import vigor_server
from tests.support.simulated_model import VOCAB_SIZE, detokenize

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|> {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_END = "<|end|>"


def save_simulated_tokenizer(folder):
    """A token for each byte, and one for each id that the engines generate."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    symbols = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    for token in range(256, VOCAB_SIZE):
        text = detokenize([token])
        is_special = text == _END or "boxed" in text
        symbols.append(text.replace(" ", symbols[32]) if is_special else f"{symbols[32]}w{token}")
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    (folder := Path(folder, "tokenizer")).mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _TEMPLATE}))
    return folder


def simulated_agents(tokenizer, allocators, *flags):
    """Its agent is `takes_turns` of example_agents.py."""
    urls = [part for server in allocators for part in ("--allocator", server.url)]
    function = "tests/support/example_agents.py:takes_turns"
    return vigor_server("agents", "--model", tokenizer, "--function", function, *urls, *flags)
