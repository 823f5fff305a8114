"""Reads the messages back out of text that a chat template wrote, for people to look at.

It goes by the markers that open a message in the common templates, and needs no tokenizer, so it
also reads an agent's contexts and old run folders. Text in another form stays as it is.
"""

import re
from typing import TypedDict

_ROLE = "system|developer|user|assistant|model|tool|ipython|observation"
_TOKEN = (
    r"<[|｜][^<>\s]{1,40}>|<\w{1,20}\|>|</?s>|<[be]os>|<seed:[be]os>|<(?:start|end)_of_turn>"
    r"|\[/(?:SYSTEM_PROMPT|TOOL_RESULTS)\]|\[gMASK\]|<sop>"
)
_OPENER = re.compile(
    # As in `<|user|>`; `<|im_start|>user` and a new line; and `[INST]`.
    rf"<[|｜](?P<named>(?i:{_ROLE}))[|｜]>"
    rf"|(?:{_TOKEN})(?P<follows>{_ROLE})(?:\n|\Z|{_TOKEN})"
    r"|\[(?P<bracketed>/?INST|SYSTEM_PROMPT|TOOL_RESULTS)\]"
)
_FIRST_TOKENS = re.compile(rf"(?:{_TOKEN})*")
_NOTHING_SAID = re.compile(r"(?:<think>\s*(?:</think>)?)?")
_LAST_TOKEN = re.compile(rf"(?:{_TOKEN})\Z")
_LONGEST_TOKEN = 43
_SYNONYMS = {
    "model": "assistant",
    "/inst": "assistant",
    "inst": "user",
    "system_prompt": "system",
    "developer": "system",
    "ipython": "tool",
    "observation": "tool",
    "tool_results": "tool",
}


class ShownMessage(TypedDict):
    role: str
    """Empty for text that no marker opens."""
    text: str


def messages_in(text: str) -> list[ShownMessage]:
    """Leaves out empty messages, such as the one that the model is about to write."""
    openers = list(_OPENER.finditer(text))
    if not openers:
        return [ShownMessage(role="", text=text)] if text else []
    roles = ["", *(opener[opener.lastgroup or 0].lower() for opener in openers)]
    opening = _FIRST_TOKENS.match(text)
    starts = [opening.end() if opening else 0, *(opener.end() for opener in openers)]
    ends = [*(opener.start() for opener in openers), len(text)]
    return [
        ShownMessage(role=_SYNONYMS.get(role, role), text=content)
        for role, start, end in zip(roles, starts, ends, strict=True)
        if not _NOTHING_SAID.fullmatch(content := without_end_tokens(text[start:end]).strip())
    ]


def question_in(prompt: str) -> str:
    """The last message of the user, or the whole prompt if it has no chat template."""
    asked = [message["text"] for message in messages_in(prompt) if message["role"] == "user"]
    return asked[-1] if asked else prompt


def without_end_tokens(text: str) -> str:
    """Removes the control tokens that close a message, of which templates write up to a few."""
    for _ in range(4):
        bare = text.rstrip()
        if not (last := _LAST_TOKEN.search(bare, max(0, len(bare) - _LONGEST_TOKEN))):
            break
        text = bare[: last.start()]
    return text
