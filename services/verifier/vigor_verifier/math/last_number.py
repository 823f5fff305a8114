"""The last number of a completion that states no answer."""

import re

_REACH = 300
_UP_TO_LAST_NUMBER = re.compile(r".*(?:\d|\\pi|[π½⅓⅔¼¾])", re.DOTALL)

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_DIGITS = (
    r"(?:\d++(?:(?:,|\{,\}|,\\!|\\,|(?<!\d{4})[ \u2009\u202f])\d{3}(?!\d))*+(?:\.\d++)?"
    r"|(?<![\w.])\.\d++)"
)
_SCRIPT = rf"(?:[\^_](?:{_GROUP}|-?\d++|\(-?\d++\))|[⁻⁰¹²³⁴-⁹]++)"
_SYMBOLIC = (
    rf"(?:\\[dt]?frac ?(?:{_GROUP}|\d){{2}}|(?:\\sqrt|√)(?:\[\d+\])? ?(?:{_GROUP}|\d++|\(\d++\))"
    r"|\\pi\b|[π½⅓⅔¼¾])"
)
_TERM = (
    rf"(?:{_DIGITS}(?:[eE][-+]?\d++|\s?(?:\\times|\\cdot|[×x*])\s?10(?=[\^⁻⁰¹²³⁴-⁹]))?|{_SYMBOLIC})"
    rf"(?:{_SCRIPT}| ?{_SYMBOLIC})*+"
)
_NUMBER = re.compile(
    # The 2 of `cm^2` or `x_2` is no number. It is matched only to be passed over.
    rf"[A-Za-z)}}]{_SCRIPT}"
    rf"|((?:(?<![\w)}}])[-−–](?:\\?\$)?)?(?:\d++ (?=\d++/\d))?{_TERM}(?: ?/ ?{_TERM}|:\d++)?"
    r"(?: ?(?:\\?%|(?:percent|hundred|thousand|[mb]illion|trillion)\b))?)"
)
_ALTERNATIVE = re.compile(r"[\s$,*\\()]*or[\s$*\\()]*(?:[a-z] ?= ?)?")
_LISTED = re.compile(r"[ $*\\)]*(?:,|,? and) [ $*\\(]*")
_CLAUSE_END = re.compile(r"[ $*\\)]*(?:[.\n]|\Z)")
# What makes a number a part of something else: `x + 5`, `\ln 5`, `x > 5`, `(3, 5)` or "not 5".
_PART_BEFORE = re.compile(
    r"(?:[×÷/^±<≤≥≠√]|(?<!is )(?<!= )\+|(?:[\w)] |(?<![\w</])\w)>|!=|[<>]=|[\w)}](?:\*| \* )|\d\*\*"
    r"|(?:[\d=)}]|(?<![A-Za-z])[A-Za-z]|\\pi|\bis) ?[-−–]"
    r"|\\(?:times|cdot|div|pm|[lg]eq?|neq?|[lg]t|overline)|\b(?:not|negative|minus)"
    r"|\b(?:sqrt|ln|log(?:_\{?\w+\}?)?|exp|sin|cos|tan)|\}\{"
    r"|[(\[{](?![a-z]{2})[^()\[\]{}\n]{1,20},|between \S+ and|\d,\Z)"
    r"(?:[ $({]|\\[,$(]|\\left)*\Z"
)
_PART_AFTER = re.compile(r"[abiknxyz]\b|\}\{| ?(?:[+^]|\\(?:times|cdot)\b)")


def last_number(text: str) -> str | None:
    """All of `-3/4` or `2\\sqrt{3}`, but no sum, which may repeat the question, nor a term."""
    head = _UP_TO_LAST_NUMBER.match(text)
    if not head:
        return None
    window = text[max(0, head.end() - _REACH) : head.end() + _REACH]
    numbers = [match for match in _NUMBER.finditer(window) if match[1]]
    if not numbers or (numbers[-1].start() == 0 and head.end() > _REACH):
        return None
    last = numbers[-1]
    if len(numbers) > 1:
        joint = window[numbers[-2].end() : last.start()]
        if _ALTERNATIVE.fullmatch(joint):
            return f"{numbers[-2][1]} or {last[1]}"
        # In "on day 3, 5 left" there is no list.
        if _LISTED.fullmatch(joint) and _CLAUSE_END.match(window, last.end()):
            return f"{numbers[-2][1]} and {last[1]}"
    is_part = _PART_BEFORE.search(window[max(0, last.start() - 30) : last.start()])
    return None if is_part or _PART_AFTER.match(window, last.end()) else last[1]
