"""Reduces the many ways of writing one thing in LaTeX, Markdown and Unicode to one."""

import re
import unicodedata
from collections.abc import Callable

from vigor_verifier.math.vocabulary import GREEK, NUMBER_WORDS

_Rewrite = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑﹣", "-"),
        **dict.fromkeys("×·⋅∙∗", "*"),
        **dict.fromkeys("÷⁄∕", "/"),
        **dict.fromkeys("\u200b\u2060\u2061\u2062\ufeff`", ""),
        **dict.fromkeys("~\u00a0", " "),
        **dict.fromkeys("°º˚", "°"),
        "′": "'",
        "’": "'",
        "″": "''",
        "、": ",",
        "。": ".",
        "∶": ":",
        "∣": "|",
        "µ": "μ",
        "℃": "°C",
        "℉": "°F",
        "⩽": "≤",
        "⩾": "≥",
        "≦": "≤",
        "≧": "≥",
        "Ø": "∅",
        "∖": "⧵",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3]",
        "∜": r"\sqrt[4]",
        "ⅈ": "i",
        "ℯ": "e",
        "…": r"\dots ",
        "⋯": r"\dots ",
        "ℤ": r"\mathbb{Z}",
        "ℕ": r"\mathbb{N}",
    }
)
_COMMANDS = {
    **dict.fromkeys(("dfrac", "tfrac", "cfrac", "nicefrac"), r"\frac"),
    **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
    **dict.fromkeys(("cdot", "times", "ast"), "*"),
    **dict.fromkeys(("le", "leq", "leqslant", "leqq"), "≤"),
    **dict.fromkeys(("ge", "geq", "geqslant", "geqq"), "≥"),
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("ldots", "cdots"), r"\dots "),
    **dict.fromkeys(("textrm", "textbf", "textit", "textsf", "texttt", "textnormal"), r"\text"),
    **dict.fromkeys(("mbox", "hbox", "operatorname"), r"\text"),
    **dict.fromkeys(("mathbf", "mathit", "mathsf", "boldsymbol", "bm", "underline"), ""),
    **dict.fromkeys(("boxed", "fbox", "displaystyle", "textstyle", "limits", "rm", "bf"), ""),
    **dict.fromkeys(("left", "right", "middle", "big", "Big", "bigg", "Bigg"), ""),
    **{size + side: "" for size in ("big", "Big", "bigg", "Bigg") for side in "lr"},
    **dict.fromkeys(("quad", "qquad", "enspace", "thinspace"), " "),
    "ne": "≠",
    "neq": "≠",
    "lt": "<",
    "gt": ">",
    "approx": "≈",
    "in": "∈",
    "div": "/",
    "pm": "±",
    "mp": "∓",
    "infty": "∞",
    "cup": "∪",
    "cap": "∩",
    "setminus": "⧵",
    "backslash": "⧵",
    "emptyset": "∅",
    "varnothing": "∅",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "lbrack": "[",
    "rbrack": "]",
    "langle": "⟨",
    "rangle": "⟩",
    "lfloor": "⌊",
    "rfloor": "⌋",
    "lceil": "⌈",
    "rceil": "⌉",
    "degree": "°",
    "textdegree": "°",
    "textcirc": r"\circ ",
    "prime": "'",
    "colon": ":",
    "varphi": r"\phi ",
    "varepsilon": r"\epsilon ",
    "vartheta": r"\theta ",
    "euro": "€",
    "textdollar": r"\$",
    "pounds": "£",
    "lor": " or ",
    "vee": " or ",
    "land": " and ",
    "wedge": " and ",
    "forall": " for all ",
    "imath": "i",
}
_ESCAPES = {"\f": r"\f", "\t": r"\t", "\b": r"\b", "\r": r"\r"}
_OPERATORS = {"<=": "≤", ">=": "≥", "+/-": "±", "**": "^"}
_CURRENCIES = {r"\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}


def _plain(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("−", "-")


def _greek(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0], "").split(" ")[-1].lower().replace("lamda", "lambda")
    name = name.capitalize() if match[0].isupper() else name
    return f"\\{name} " if name in GREEK else match[0]


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, repeated = match[1] or "0", match[2], match[3] or match[4]
    bottom = "9" * len(repeated) + "0" * len(fixed)
    return rf"\frac{{{int(whole + fixed + repeated) - int(whole + fixed)}}}{{{bottom}}}"


def _rewrites(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[_Rewrite]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_UNICODE = _rewrites(
    (r"[\uff01-\uff5e\U0001d400-\U0001d7ff]+", _plain),
    (r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda m: f"^{{{_plain(m)}}}"),
    (r"[₀-₉ₙ]+", lambda m: f"_{{{_plain(m)}}}"),
    (r"[¼-¾⅐-⅞]", lambda m: r"\frac{" + _plain(m).replace("⁄", "}{") + "}"),
    (r"[①-⑳]+", lambda m: ", ".join(unicodedata.normalize("NFKC", digit) for digit in m[0])),
    (r"[Α-Ωα-ορ-ω]", _greek),
)
_LATEX = _rewrites(
    # JSON written with single backslashes turns `\frac` into a form feed and `rac`.
    (r"\f(?=rac)|\t(?=ext|imes|heta)|\x08(?=[a-z])|\r(?=ight)", lambda m: _ESCAPES[m[0]]),
    (r"(?<!\\)\\\\(?=(?:d?frac|pi|sqrt|text|left|right|infty|bigg)\b)(?!.*\\end)", r"\\"),
    (r"<su([pb])>([^<]*)</su\1>", lambda m: ("^" if m[1] == "p" else "_") + f"{{{m[2]}}}"),
    (r"\\(?:left|right)\.|\\(?:hspace|phantom|color|textcolor)\{[^{}]*\}", ""),
    (r"(?<=\\\\)\[[\d.]+(?:pt|mm|em|ex)\]", ""),
    (r"\\\\|\\([A-Za-z]+)", lambda m: _COMMANDS.get(m[1], m[0])),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|\u2009|\u202f) ?(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{[,.]\}(?=\d)", "."),
    (r"(\\\\)|\\[,;:! \n()\[\]]|(?<!\\)\$", lambda m: m[1] or " "),
    (r"\s+", " "),
)
_NUMBER = r"(?:\d(?:[\d.]|,(?=\d))*|\.\d+|\\frac ?\{\d+\}\{\d+\})"
_UNIT = r" ?\\(?:text|mathrm) ?\{[A-Za-z ]+\}(?:\^\d|\^\{\d\})? ?"
_NOTATION = _rewrites(
    (r"(?<![\w)}])\*\*|\*\*(?! ?[-\w({\\])|^ ?\*(?=.*\*\.? ?$)|\*(?=\.? ?$)", ""),
    (r"(?:\{ ?\})?\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°|\\text\{o\})|\\circ(?= ?$)", "°"),
    (r"\^ ?\{('+)\}|\^('+)", r"\1\2"),
    (r"(\\text ?\{ ?)?° ?(?:\\(?:text|mathrm) ?\{ ?)?([CF])\b ?\}?", r"\\text{ °\2}"),
    (r"°C|degrees? (?i:c|celsius)\b", "celsius"),
    (r"°F|degrees? (?i:f|fahrenheit)\b", "fahrenheit"),
    (r"\\?%|per cent\b", r"\\text{ percent}"),
    (r"\\text ?\{ ?(\\\$|[€£¥₹]) ?\}", r"\1"),
    (
        rf"(\\\$|[€£¥₹]) ?(-?{_NUMBER})?",
        lambda m: (m[2] or "") + rf"\text{{ {_CURRENCIES[m[1]]}}}",
    ),
    (r"(?<=\d) ?(?i:([ap])\.m\b\.?)|(?<=[ {])(?i:([ap])\.m\b\.?)", r" \1\2m"),
    (r"\^\{(?:\\(?:text|mathrm) ?\{)? ?(?:st|nd|rd|th) ?\}?\}|\^\\text\{(?:st|nd|rd|th)\}", ""),
    (r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th)\b", ""),
    (r"(?<=\d) ?x ?(?=10\^)", "*"),
    (r"(?<=\d)\\(?:text|mathrm)\{([eE])\}(?=\{?[-+]?\d)", r"\1"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", "∪"),
    (r"(?:^|(?<=[ ,=]))(?:\\(?:text|mathrm))?\{([0-9A-F]+)\}(?=_)", r"\1"),
    (rf"\\frac ?\{{({_UNIT})\}}\{{({_UNIT})\}}", r"\1/\2"),
    (r"(\d*)\.(\d*) ?(?:\\(?:overline|bar|dot) ?\{(\d+)\}|\\overline ?(\d))", _repeating_decimal),
    (r"(?<![\w.^_/}])(\d+) (\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.^_])(?<!frac )\d{1,3}(?: \d{3})+(?!\d)", lambda m: m[0].replace(" ", "")),
    (
        r"(?<=\w) ?_?\{? ?\(? ?(?:\\text ?\{)? ?\(?(?:in )?base[ -]?\}? ?(\w+)[ )}]*$",
        lambda m: f"_{{{NUMBER_WORDS.get(m[1], m[1])}}}",
    ),
    (
        r"(?<=\d)_\{(?:\\text ?\{)? ?([a-z]+) ?\}?\}",
        lambda m: f"_{{{NUMBER_WORDS.get(m[1], m[1])}}}",
    ),
    (r"\\mathbb ?(?:\{ ?R ?\}|R)", "ℝ"),
    (r"<=|>=|\+/-|\*\*", lambda m: _OPERATORS[m[0]]),
    (r'^ ?["“]([^"”]*)["”][ .]*$', r"\1"),
    (r"^[ :]+|(?<!\.\.)[ .,;]+$|(?<!\.)\. ?(?=[\]}])", ""),
)


def _rewritten(text: str, rewrites: list[_Rewrite]) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text


def normalized(text: str) -> str:
    if not text.isascii():
        text = _rewritten(text, _UNICODE)
    return _rewritten(_rewritten(text.translate(_CHARACTERS), _LATEX), _NOTATION)


_GROUPED = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")
# `\log` is natural in some books, and to base 10 in others.
_BARE_LOG = re.compile(r"(?<![a-z])log(?![a-z]| ?_)")
# `2e-1` is 0.2, or twice e less one.
_TIMES_E = re.compile(r"(?<![\d.])([2-9]e)(?=[-+][1-9](?![\d.]))")
# `12 m` is twelve metres, or twelve times m.
_UNIT_LETTER = re.compile(r"(?:\w ?= ?)?-?([\d.,]+) ([mgshLNJWVK](?:/[sh])?)(?:\^\{?[23]\}?)?")


def readings(text: str, is_gold: bool) -> list[str]:
    """The ways to read normalized text. `12,500` is one number, or a list of two."""
    ungrouped = _GROUPED.sub(_ungrouped, text)
    found = [ungrouped, _BARE_LOG.sub("lg", ungrouped), _TIMES_E.sub(r"\1 ", ungrouped)]
    if not any(",0" in grouped for grouped in _GROUPED.findall(text)):
        found.append(text)
    measured = _UNIT_LETTER.fullmatch(ungrouped)
    # A gold such as `2 m` is as likely algebra, and then a bare 2 would be wrong.
    if measured and not (is_gold and len(measured[1] + measured[2]) == 2):
        start, end = measured.span(2)
        found.append(rf"{ungrouped[:start]}\text{{{measured[2]}}}{ungrouped[end:]}")
    return list(dict.fromkeys(found))


def _ungrouped(match: re.Match[str]) -> str:
    """`(1,250)` is a pair, though `(1,000)` cannot be."""
    before, after = match.string[: match.start()].rstrip("- "), match.string[match.end() :].lstrip()
    enclosed = before.endswith(("(", "[", r"\{")) and after.startswith((")", "]", r"\}"))
    return match[0] if enclosed and ",0" not in match[0] else match[0].replace(",", "")
