import pytest

from vigor_verifier.code.extract import extract_program

DOCSTRING = 'def f():\n    """\n    ```python\n    f()\n    ```\n    """\n'


@pytest.mark.parametrize(
    ("completion", "program"),
    [
        ("a = 1", "a = 1"),
        ("\ufeffa = 1\r\n", "a = 1\n"),
        ("```python\nold\n```\n```python\na\n```\n```\nsample\n```", "a\n"),
        ("```\nold\n```\ntext\n```\na\n```\n```text\nsample\n```", "a\n"),
        ("```text\nsample\n```\nbetween\n```cpp\nint a;\n```", None),
        ("```Python\r\na\r\n```\r\n", "a\n"),
        ("``` py title=x\na\n```", "a\n"),
        ("~~~python3\na\n~~~", "a\n"),
        ("<think>So.</think>```python\na\n```</answer>", "a\n"),
        ("Run `main`, like so: ```python\na\n``` and that is all", "a\n"),
        ("```python\na```\nDone.", "a\n"),
        ("```python\nold```\n```python\na\n```", "a\n"),
        ("1. Write:\n    ```python\n    if a:\n        b\n\n    ```", "if a:\n    b\n\n"),
        ("  ```python\nif a:\n    b\n  ```", "if a:\n    b\n"),
        ("```python\nprint('```')\nb\n```", "print('```')\nb\n"),
        (f"```python\n{DOCSTRING}```", DOCSTRING),
        ('````python\ns = """\n```\n"""\n````', 's = """\n```\n"""\n'),
        ("```python\na", "a\n"),
        ("```python\na\n```\nOr:\n```python\ncut of", "a\n"),
        ("I must answer in ```python\nso here it is\n```python\na\n```", "a\n"),
        ("<think>```python\ndraft\n</think>```python\na\n```", "a\n"),
        ("Use ```python``` fences.\n```\na\n```", "a\n"),
        ("```python\na\n```\n```python\n```", ""),
        ("- ```pypy3\n  a\n  ```", "a\n"),
        ("a = 1<|im_end|>", "a = 1"),
        ("<answer>\na\n</answer>", "\na\n"),
        # Reasoning holds drafts, and no program.
        ("<think>\n```python\ndraft\n```\nBut", ""),
        ("```python\ndraft\n```\n</think>a", "a"),
        ("<think>\n```python\ndraft\n```\n</think>\n```\na\n```", "a\n"),
        ("<think>\n```python\ndraft\n```\n</think>\n```python\ncut of", "cut of\n"),
        ("```python\ns.split('</think>')\n```", "s.split('</think>')\n"),
        # The prompt opened the fence.
        ("import os\n```\nThat is all.", "import os\n"),
        ("n = 5, so:\n```\na\n```", "a\n"),
        ("```python\ndef f(): 1\n```\n```python\nprint(f())\n```", "print(f())\n"),
    ],
)
def test_finds_the_program(completion, program):
    assert extract_program(completion) == (completion if program is None else program)


@pytest.mark.parametrize(
    "completion",
    [
        "    return 1\n",
        "```python\n    return 1\n```",
        "Here:\n```python\ndef f():\n    return 1\n```",
        "```python\nfrom __future__ import annotations\ndef f() -> Unknown:\n    return 1\n```",
    ],
)
def test_a_prefix_takes_a_body_or_a_whole_function(completion):
    namespace = {}
    exec(extract_program(completion, 'import os\ndef f():\n    """One."""\n'), namespace)
    assert namespace["f"]() == 1


def test_a_prefix_alone_is_no_program():
    assert not extract_program("\n", "def f(): return None\n").strip()
