"""The shipped parts that shape a reward: a check of the reply's form, and a penalty for length."""

import re

from vigor_proto.tasks import FormatTask, LengthTask, ReplyFormat
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.math.extraction import last_marked
from vigor_verifier.reasoning import form_left_open, reply_in

_WANTED: dict[ReplyFormat, str] = {
    "boxed": r"an answer in \boxed{}",
    "hash": "an answer after ####",
    "answer_line": "an answer after Answer:",
    "answer_tags": "an answer in <answer> tags",
    "code_block": "a closed code block",
    "think": "one <think> block and then a reply",
    "think_answer": "one <think> block and then only one <answer> block",
}
_FENCE = re.compile(r"^[ \t]*+```", re.MULTILINE)
# An answer is at a reply's end, and this runs in the server's own process.
_END_OF_REPLY = 20_000


def check_format(task: FormatTask, item: VerifyItem) -> list[Verdict]:
    """`item` has whole completions, with their reasoning."""
    open_form = form_left_open(item.prompt)
    fits = [_has_format(task.format, text, open_form) for text in item.completions]
    lacking = f"the reply lacks {_WANTED[task.format]}"
    return [Verdict(status="ok", reward=float(ok), detail=None if ok else lacking) for ok in fits]


def penalize_length(task: LengthTask, item: VerifyItem) -> list[Verdict]:
    """DAPO's soft overlong punishment (arXiv 2503.14476, equation 13)."""
    if item.token_counts is None:
        missing = Verdict(status="invalid_task", detail="a length task needs token_counts")
        return [missing] * len(item.completions)
    free = task.max_tokens - task.buffer
    return [
        Verdict(status="ok", reward=max(-1, min(0, (free - count) / task.buffer)))
        for count in item.token_counts
    ]


def _has_format(form: ReplyFormat, completion: str, open_form: str | None) -> bool:
    reply = reply_in(completion, open_form).text.strip()
    if form == "code_block":
        return any(block.partition("\n")[2].strip() for block in _FENCE.split(reply)[1:-1:2])
    if form not in ("think", "think_answer"):
        stated = last_marked(reply[-_END_OF_REPLY:], form)
        return bool(stated and stated.text)
    whole = ("<think>" if open_form else "") + completion.lstrip()
    thought, closed, _ = whole.partition("</think>")
    if not (closed and reply and whole.count("</think>") == 1 and _is_block(thought, "think")):
        return False
    answer, closed, rest = reply.partition("</answer>")
    return form == "think" or bool(closed and not rest and _is_block(answer, "answer"))


def _is_block(text: str, tag: str) -> bool:
    """Whether the text is the tag, once, and then something."""
    before, _, inside = text.partition(f"<{tag}>")
    return not before and bool(inside.strip()) and f"<{tag}>" not in inside
