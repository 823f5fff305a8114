"""How model families write reasoning and tool calls, as response templates for transformers.

These serve a tokenizer that brings no `response_template` of its own.
"""

from typing import Any

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# A policy that repeats itself must not make a search quadratic, which would hold up all episodes.
# `(*SKIP)` resumes a failed search after the spaces, or the unclosed parameter, that it has read.
_OPENS_CALL = r"\s*+(*SKIP)<tool_call>"
_PARAMETER = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)(?:\n?</parameter>|\Z(*SKIP)(*FAIL))"


def _format(**tool_calls: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "reasoning_content": {"open_pattern": r"\A\s*<think>", "close_pattern": r"</think>\s*"},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    if tool_calls:
        fields["tool_calls"] = {"repeats": True, **tool_calls}
    # Of the prompt, only a `<think>` that it leaves open belongs to the reply.
    return {"start_anchor_pattern": r"\A.*?(?=<think>\s*\Z|\Z)", "fields": fields}


WITHOUT_TOOLS = _format()

WITH_TOOLS = [
    # Qwen 2.5 and 3, Hermes, SmolLM3 and Granite.
    _format(
        open_pattern=_OPENS_CALL,
        close_pattern=r"</tool_call>\s*",
        content="json",
        transform={"type": "function", "function": "{content}"},
    ),
    # Qwen 3.5, Qwen3-Coder and Nemotron 3.
    _format(
        open_pattern=_OPENS_CALL + r"\s*<function=(?P<name>[^<>\n]+)>",
        close_pattern=r"</function>\s*</tool_call>\s*",
        content="xml-inline",
        content_args={"tag_pattern": _PARAMETER},
        transform=_NAMED_CALL,
    ),
    # GLM 4.5 and later.
    _format(
        open_pattern=_OPENS_CALL + r"(?P<name>[\w.-]+)",
        close_pattern=r"</tool_call>\s*",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
        transform=_NAMED_CALL,
    ),
    # Mistral's models from 2025 on.
    _format(
        open_pattern=r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        close_pattern=r"\}\K\s*(?=\[TOOL_CALLS\]|\Z)",
        content="json",
        transform=_NAMED_CALL,
    ),
    # Llama 3.1 and later.
    _format(
        open_pattern=r'\A\s*(?:<\|python_tag\|>)?\{(?:"type": ?"function", ?)?'
        r'"name": ?"(?P<name>[\w.-]+)", ?"parameters":',
        close_pattern=r"\}\s*\Z",
        content="json",
        transform=_NAMED_CALL,
    ),
]
