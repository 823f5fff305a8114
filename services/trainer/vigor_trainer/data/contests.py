"""Readers for CodeContests and Open-R1's Codeforces, which are judged as their contests were."""

import re

from vigor_trainer.data.code_tests import Tests, code_task, read_tests
from vigor_trainer.data.family import BareQuestion, RowPrompt, TaskFields, as_question
from vigor_trainer.data.rows import Cells, UnusableRow, structured, table

_CODE_CONTESTS_CPP, _CODE_CONTESTS_PYTHON_3 = 2, 3
_ANY_CASE = re.compile(
    r"(?i)\b(?:print|output)\b[^.]{0,80}\bin (?:any|arbitrary|either) (?:case|register)\b"
)
_ANY_ANSWER = re.compile(
    r"(?i)\b(?:print|output) any (?:one )?of (?:them|those|these)\b"
    r"|\b(?:several|multiple|many|more than one)\b[^.]{0,80}\b(?:print|output) any\b(?! letter)"
)
_OTHER_WORD = re.compile(r"(?i)\b(?!(?:yes|no)\b)\w*[^\W\d]")
# Open-R1's checker is a script. It gets the paths of the input, the expected output and the
# program's, without their empty lines, and prints 1 or 100 to accept.
_CHECKER_OF_SCRIPT = """
import contextlib, io, sys

def check(*texts):
    sys.argv = ["checker.py", "input.txt", "correct_output.txt", "solution_output.txt"]
    for name, text in zip(sys.argv[1:], texts):
        if name != "input.txt":
            text = "".join(line + "\\n" for line in text.split("\\n") if line)
        with open(name, "w") as file:
            file.write(text)
    said = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(said):
        try:
            exec(SCRIPT, {"__name__": "__main__"})
        except SystemExit as request:
            if request.code:
                return False
    said.seek(0)
    return said.read().strip() in ("1", "100")
"""


def code_contests(cells: Cells) -> TaskFields:
    if cells.get("input_file") or cells.get("output_file"):
        raise UnusableRow("a problem that uses files, and the tests feed standard input")
    statement = str(cells.get("description"))
    if _ANY_ANSWER.search(statement):
        raise UnusableRow("a problem with several right outputs, and no checker")
    groups = [table(cells.get(f"{kind}_tests")) for kind in ("public", "private", "generated")]
    streams = {key: [s for g in groups for s in g.get(key, [])] for key in ("input", "output")}
    return code_task(_as_in_contests(read_tests(streams), statement))


def code_contests_solutions(cells: Cells) -> list[str]:
    given = table(cells.get("solutions"))
    pairs = zip(given.get("language", []), given.get("solution", []), strict=False)
    judged = (_CODE_CONTESTS_CPP, _CODE_CONTESTS_PYTHON_3)
    return [source for language, source in pairs if language in judged]


def codeforces(cells: Cells) -> TaskFields:
    if cells.get("interaction_format") or (cells.get("input_mode") or "stdio") != "stdio":
        raise UnusableRow("a problem that is interactive or uses files")
    if str(cells.get("executable")).lower() == "false":
        raise UnusableRow("a problem whose tests the dataset marks as not executable")
    statement = f"{cells.get('description')}\n{cells.get('output_format')}"
    tests = _as_in_contests(read_tests(cells["official_tests"] or []), statement)
    if isinstance(script := cells.get("generated_checker"), str) and script.strip():
        tests["checker"] = f"SCRIPT = {script!r}\n{_CHECKER_OF_SCRIPT}"
    return code_task(tests)


def _as_in_contests(tests: Tests, statement: str) -> Tests:
    """Judges compare word by word. Case is ignored only where it cannot be what is asked for."""
    outputs = (case["output"] for case in tests["cases"])
    ignore_case = _ANY_CASE.search(statement) or not any(map(_OTHER_WORD.search, outputs))
    return tests | {"ignore_spacing": True, "ignore_case": bool(ignore_case)}


def codeforces_prompt(cells: Cells) -> RowPrompt | None:
    if cells.get("prompt") or not cells.get("description"):
        return as_question(cells)
    examples = [
        f"Input:\n{example['input'].rstrip()}\nOutput:\n{example['output'].rstrip()}"
        for example in structured(cells.get("examples") or [])
    ]
    sections = {
        "Input": cells.get("input_format"),
        "Output": cells.get("output_format"),
        "Examples": "\n\n".join(examples),
        "Note": cells.get("note"),
    }
    titled = [f"## {title}\n{text}" for title, text in sections.items() if text]
    return BareQuestion("\n\n".join([cells["description"], *titled]))
