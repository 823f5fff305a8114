"""The last number of a completion that states no answer."""

import re

_REACH = 300
_UP_TO_LAST_NUMBER = re.compile(r".*(?:\d|\\pi|[π½⅓⅔¼¾])", re.DOTALL)

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_DIGITS = r"(?:\d++(?:(?:,|\{,\}|,\\!|\\,)\d{3}(?!\d))*+(?:\.\d++)?|(?<![\w.])\.\d++)"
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
    rf"|((?:(?<![\w)}}])[-−](?:\\?\$)?)?(?:\d++ (?=\d++/\d))?{_TERM}(?:/{_TERM}|:\d\d\b)?"
    r"(?: ?(?:\\?%|percent\b|thousand\b|[mb]illion\b|trillion\b))?)"
)
_ALTERNATIVE = re.compile(r"[\s$,\\()]*or[\s$\\()]*")


def last_number(text: str) -> str | None:
    """All of `-3/4` or `2\\sqrt{3}`, but never a sum, which could just repeat the question."""
    head = _UP_TO_LAST_NUMBER.match(text)
    if not head:
        return None
    window = text[max(0, head.end() - _REACH) : head.end() + _REACH]
    numbers = [match for match in _NUMBER.finditer(window) if match[1]]
    if not numbers or (numbers[-1].start() == 0 and head.end() > _REACH):
        return None
    last = numbers[-1]
    if len(numbers) > 1 and _ALTERNATIVE.fullmatch(window, numbers[-2].end(), last.start()):
        return f"{numbers[-2][1]} or {last[1]}"
    return last[1]
