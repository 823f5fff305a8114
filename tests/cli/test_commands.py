import os
import pty
import subprocess

import pytest

from tests.support.processes import VIGOR
from vigor_cli.commands.serve import parse_settings
from vigor_cli.main import main
from vigor_proto import VigorError
from vigor_trainer.config import load_config


def test_init_writes_a_config_that_loads_and_overwrites_nothing(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    assert load_config(tmp_path / "train.toml").data.train == str(tmp_path / "train.jsonl")
    (tmp_path / "train.toml").unlink()
    (tmp_path / "train.jsonl").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "train.jsonl already exists" in capsys.readouterr().err
    assert (tmp_path / "train.jsonl").read_text() == "mine"


@pytest.mark.parametrize("override", [["--run.stepz", "3"], ["--run.stepz=a b"]])
def test_an_override_may_come_before_the_config(tmp_path, capsys, override):
    main(["init", str(tmp_path)])
    assert main(["train", *override, str(tmp_path / "train.toml")]) == 1
    assert "train.toml: run.stepz" in capsys.readouterr().err


def test_an_error_leaves_out_a_urls_password(monkeypatch, capsys):
    def fail(_):
        raise VigorError("cannot reach the allocator at http://me:hunter2@a:1")

    monkeypatch.setattr("vigor_cli.commands.init.run", fail)
    assert main(["init", "first"]) == 1
    assert capsys.readouterr().err == "error: cannot reach the allocator at http://a:1\n"


def test_fetch_moves_the_link_to_the_named_model(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        assert main(["fetch", str(tmp_path / name), "--link", str(tmp_path / "policy")]) == 0
        assert (tmp_path / "policy").resolve() == tmp_path / name


def test_flags_outrank_variables_and_both_can_repeat(monkeypatch):
    monkeypatch.setenv("VIGOR_PORT", "1")
    monkeypatch.setenv("VIGOR_VERIFIER", "http://a:1, http://b:1")
    flags = ["--port=2", "--no-lookahead", "--engine=http://c:1", "--engine=http://d:1"]
    settings = parse_settings("allocator", flags)
    assert (settings.port, settings.lookahead) == (2, False)
    assert settings.verifier + settings.engine == [f"http://{host}:1" for host in "abcd"]


@pytest.mark.parametrize(
    ("arguments", "named"), [(["verifier", "--port=x"], "VIGOR_PORT"), (["engine"], "--model")]
)
def test_a_wrong_flag_is_named(capsys, arguments, named):
    assert main(["serve", *arguments]) == 1
    assert named in capsys.readouterr().err


def test_a_terminal_shows_a_line_while_a_command_loads(tmp_path):
    ours, theirs = pty.openpty()
    command, env = [*VIGOR, "init", tmp_path], os.environ | {"TERM": "xterm"}
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        subprocess.run(command, stderr=terminal, env=env, check=True, timeout=120)
        shown = screen.read(1000)
    assert shown.startswith(b"loading vigor init") and shown.endswith(b"\r\x1b[K")
