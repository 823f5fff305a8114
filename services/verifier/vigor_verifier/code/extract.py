"""Finds the program in a reply, from which the reasoning has already been removed."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from vigor_verifier.code import names
from vigor_verifier.code.blocks import MOST_CHARACTERS, assemble

_PYTHON_TAGS = frozenset({"python", "python3", "py", "py3", "pypy", "pypy3"})
_CPP_TAGS = frozenset(
    {
        "c",
        "cc",
        "cxx",
        *(name + year for name in ("cpp", "c++") for year in ("", "11", "14", "17", "20", "23")),
    }
)
_MAIN = re.compile(r"\bmain\s*+\([^()]{0,100}+\)\s*+(?:->\s*+int\s*+)?(?:\{|try\b|//|/\*)")
_INCLUDE = re.compile(r"(?m)^[ \t]*+#[ \t]*+include\b")
_CPP_START = re.compile(r"#[ \t]*+(?:include|pragma|define)\b|(?m:^(?:using|extern|int) )")
# Models also open a fence at the end of a sentence, and write on after they close one.
_OPENING = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)([^`]*+)")
_CLOSING = re.compile(r"([ \t]*+)(`{3,}+|~{3,}+)(?![\w'\"])")
_MARGIN = re.compile(r"\s*+(?:(?:[-*]|\d++[.)]) ++(?=```))?")
_STARTS_AS_CODE = re.compile(r"\n*+(?:import |from \S+ import |def |class |    |[\w, ]++= )")
# A line that starts as a sentence, a list item or a tag does, and not as `N, M = ...` or `A[0]`.
_PROSE = re.compile(
    r"(?m)^(?![\sa-z_@#)\]}\"']|(?!O\()\w++(?:\.\w++)*+[(\[]"
    r"|[*(\[]?\w++(?:, ?\*?\w++)*+[)\]]?(?:: ?[\w\[\], ]++)? *+[-+*/%|&^]*+=).++\n?"
)
_PROSE_CHECKED = 4000
_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+\n", re.MULTILINE)


class _Fence(NamedTuple):
    mark: str
    tag: str
    indent: int
    lines: list[str]


def extract_program(
    reply: str, prefix: str = "", wanted: frozenset[str] = frozenset(), *, is_cut_off: bool = False
) -> str:
    """`wanted` holds the names that the tests take from the program, if it is not a script."""
    text = _plain(reply)
    if blocks := _blocks(_reopened(text), _PYTHON_TAGS, is_cut_off):
        tagged = [_dedented(fence) for fence in blocks if fence.tag]
        every = [_dedented(fence) for fence in blocks]
        code = assemble(tagged, every, wanted, prefix)
    else:
        code = _untagged(text)
        if is_cut_off and code == text:
            return ""
        if "```" not in code and (parts := _between_prose(code, prefix)):
            code = assemble([], parts, wanted, prefix)
    if not prefix or not code.strip():
        return code
    # Python accepts these imports only at the very top.
    return "".join(_FUTURE_IMPORT.findall(code)) + _joined(prefix, _FUTURE_IMPORT.sub("", code))


def is_only_prose(source: str) -> bool:
    """For what `extract_program` gives, which is the reply itself where it has no code block."""
    return not _PROSE.sub("", source[:_PROSE_CHECKED]).strip()


def extract_cpp(reply: str, prefix: str = "", *, is_cut_off: bool = False) -> str:
    """The last block that defines `main`, with the earlier parts that it continues."""
    text = _plain(reply)
    fences = _blocks(text, _CPP_TAGS, is_cut_off)
    blocks = [_dedented(fence) for fence in fences]
    mains = [place for place, block in enumerate(blocks) if _MAIN.search(block)]
    if not mains:
        bare = text.partition("```")[0]
        start = _CPP_START.search(bare)
        is_whole = start and _MAIN.search(bare) and not (is_cut_off and bare == text)
        code = bare[start.start() : bare.rfind("}") + 1] if start and is_whole else ""
        code = code or "".join(blocks[-1:])
        return code and f"{prefix}\n{code}".removeprefix("\n")
    # A block with its own includes is a program. A later `main` without them may only show its use.
    whole = [place for place in mains if _INCLUDE.search(blocks[place])]
    first = last = (whole or mains)[-1]
    if not whole:
        first = max((n for n in range(last) if _INCLUDE.search(blocks[n])), default=last)
    parts = [blocks[n] for n in range(first, last) if n not in mains and fences[n].tag]
    return "\n".join(filter(None, [prefix, *parts, blocks[last]]))


def _plain(reply: str) -> str:
    return reply.removeprefix("\ufeff").replace("\r\n", "\n")


def _blocks(text: str, tags: frozenset[str], is_cut_off: bool) -> list[_Fence]:
    fences = [each for each in _fences(text) if not each[0].tag or each[0].tag in tags]
    # A fence that never closes counts only if no whole one of its kind exists.
    whole_kinds = {bool(fence.tag) for fence, is_closed in fences if is_closed}
    return [
        fence
        for fence, is_closed in fences
        if is_closed or not (is_cut_off or bool(fence.tag) in whole_kinds)
    ]


def _untagged(text: str) -> str:
    inner = text.strip()
    is_tagged = inner.startswith("<answer>") and inner.endswith("</answer>")
    return inner.removeprefix("<answer>").removesuffix("</answer>") if is_tagged else text


def _between_prose(text: str, prefix: str) -> list[str]:
    """The runs of code in a reply that has no fence, unless all of it is a program."""
    parts = _PROSE.split(text)
    if len(parts) == 1 or len(text) > MOST_CHARACTERS:
        return []
    try:
        names.parse(_joined(prefix, text) if prefix else text)
    except names.NOT_PYTHON:
        code = [part.rstrip() + "\n" for part in parts if part.strip()]
        return code if prefix else list(map(textwrap.dedent, code))
    return []


def _reopened(text: str) -> str:
    """Where the prompt opened the fence, the completion only closes it."""
    first = text.find("```")
    closes = first > 0 and text[first - 1 : first + 4].rstrip() == "\n```" and text.count("```") % 2
    return f"```python\n{text}" if closes and _STARTS_AS_CODE.match(text) else text


def _joined(prefix: str, code: str) -> str:
    header = prefix.rstrip().rpartition("\n")[2]
    if header.endswith(":") and "#" not in header and not code.lstrip("\n")[0].isspace():
        # The prefix ends in a bare signature, and the completion writes the whole function anew.
        return f"{prefix.rstrip()} pass\n{code}"
    return prefix + code if prefix.endswith("\n") else f"{prefix}\n{code}"


def _fences(text: str) -> Iterator[tuple[_Fence, bool]]:
    """Each fence, and whether it was closed."""
    fence = None
    for line in text.split("\n"):
        if fence is None:
            fence = _opened_by(line)
        elif _closes(line, fence):
            yield fence, True
            fence = None
        elif (inner := _opened_by(line)) and _restarts(line, inner, fence):
            yield _cut_short(fence)
            fence = inner
        else:
            fence.lines.append(line)
    if fence:
        yield _cut_short(fence)


def _opened_by(line: str) -> _Fence | None:
    indent = margin.end() if (margin := _MARGIN.match(line)) else 0
    if match := _OPENING.fullmatch(line, indent):
        return _Fence(match[1], match[2].lower(), indent, [])
    match = _OPENING.fullmatch(line, max(0, line.find("```")))
    return _Fence(match[1], match[2].lower(), 0, []) if match and not match[3].strip() else None


def _closes(line: str, fence: _Fence) -> bool:
    match = _CLOSING.match(line)
    return bool(
        match and _is_level_with(fence, len(match[1]), match[2]) and not _names_python(line)
    )


def _names_python(line: str) -> bool:
    return line.strip("`~ \t").lower() in _PYTHON_TAGS


def _restarts(line: str, inner: _Fence, fence: _Fence) -> bool:
    """A `python` fence inside another means that the first was never closed."""
    return _names_python(line) and _is_level_with(fence, inner.indent, inner.mark)


def _is_level_with(fence: _Fence, indent: int, mark: str) -> bool:
    """Not so for a fence quoted in a docstring, or inside a longer mark."""
    return indent < fence.indent + 4 and mark.startswith(fence.mark)


def _cut_short(fence: _Fence) -> tuple[_Fence, bool]:
    """A fence with no closing line may have its mark at the end of its last line of code."""
    for number, line in enumerate(fence.lines):
        if line.rstrip().endswith(fence.mark):
            last = line.rstrip().removesuffix(fence.mark)
            return fence._replace(lines=[*fence.lines[:number], last]), True
    return fence, False


def _dedented(fence: _Fence) -> str:
    """A fence in a list item is indented as a whole."""
    indented = all(not line[: fence.indent].strip() for line in fence.lines)
    return "".join(line[fence.indent if indented else 0 :] + "\n" for line in fence.lines)
