"""Joins data, scripts and styles into one HTML file that loads nothing from anywhere else.

The data is JSON, and the scripts put it in the page only as text nodes. The content security
policy allows exactly these scripts, and no way to turn a string into markup.
"""

import base64
import functools
import hashlib
import html
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vigor_trainer.store.files import replacing

_WEB = Path(__file__).with_name("web")
_STYLES = ("uplot/uPlot.min.css", "style.css")
_SHARED_SCRIPTS = (
    *("uplot/uPlot.iife.min.js", "dom.js", "numbers.js", "view.js", "theme.js"),
    *("plot.js", "chart.js"),
)
_START = b'<!doctype html>\n<html lang="en" data-heartbeat="'


class Encoded(bytes):
    """JSON that is ready for the page, so that its size is known and it can be cached."""


def encoded(value: Any) -> Encoded:
    """NaN and infinity become strings, and a lone surrogate becomes its escape."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return encoded(json.loads(json.dumps(value), parse_constant=str))
    return Encoded(text.replace("<", "\\u003c").encode(errors="backslashreplace"))


def write_page(
    path: Path, title: str, scripts: Sequence[str], data: Any, is_followed: bool = False
) -> None:
    """`scripts` are files of `web/`. A followed page is the trainer's, and rereads itself."""
    style, guard = _joined(_STYLES), _joined(("reread.js",))
    script = _joined((*_SHARED_SCRIPTS, *scripts))
    policy = (
        f"default-src 'none'; script-src {_hash(guard)} {_hash(script)}; "
        f"style-src {_hash(style)}; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'" + "; frame-src 'self' file:" * is_followed
    )
    head = f"""" data-written="{time.time_ns()}">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<script>{guard}</script>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(title)} · vigor-rl</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs scripts. Open it in a browser, or in Jupyter press Trust HTML.</noscript>
<script type="application/json" id="data">"""
    with replacing(path, writer=".followed" * is_followed) as draft, draft.open("wb") as file:
        file.write(_START + _now() + head.encode(errors="replace"))
        file.writelines(_pieces(data))
        file.write(f"</script>\n<script>{script}</script>\n</body>\n</html>\n".encode())


def renew_heartbeat(path: Path) -> None:
    """Overwrites the time at the start of the file, which shows that its writer is still there."""
    with path.open("r+b", buffering=0) as file:
        file.write(_START + _now())


def _now() -> bytes:
    return b"%015d" % (time.time() * 1000)


def _pieces(value: Any) -> Iterator[bytes]:
    """JSON in small pieces, so that the whole page is never in memory twice."""
    if isinstance(value, Encoded):
        yield value
    elif isinstance(value, dict) and value:
        for place, (key, each) in enumerate(value.items()):
            yield (b"," if place else b"{") + encoded(key) + b":"
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list) and value:
        for place, each in enumerate(value):
            yield b"," if place else b"["
            yield from _pieces(each)
        yield b"]"
    else:
        yield encoded(value)


@functools.cache
def _joined(names: tuple[str, ...]) -> str:
    return "\n".join((_WEB / name).read_text(encoding="utf-8") for name in names)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
