"""Runs of an agent: its config, its rows, and training through the real services."""

import json
import shlex
import sys

import pytest

from tests.support.commands import vigor
from tests.support.docs import examples
from tests.support.episodes import agents_service, assert_trainer_scores_as_engines_did
from tests.support.training import Experiment, diagnosed, steps
from tests.support.written_runs import shown_run
from vigor_cli.commands.serve import parse_settings
from vigor_cli.main import main
from vigor_cli.stack.launches import agents_launch
from vigor_client import Client
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.display import Display
from vigor_trainer.inputs import Inputs, check_inputs
from vigor_trainer.rewards import prompt_of
from vigor_trainer.store.folder import RunFolder

FUNCTION = '[agent]\nfunction = "agent.py:solve"\n'
SERVED = """
[agent]
name = "forks"
max_turns = 5
[run]
steps = 2
[batch]
prompts = 2
[strategy]
name = "uniform"
rollouts = 4
[sampling]
max_tokens = 3
[optimizer]
lr = 3e-3
"""


@pytest.fixture
def write(tmp_path, tiny_model):
    def config_file(text, rows=None):
        (tmp_path / "agent.py").write_text("def solve(episode): ...\n")
        if rows is not None:
            lines = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
            (tmp_path / "rows").write_text(lines)
            text = f'[data]\ntrain = "rows"\n{text}'
        (tmp_path / "run.toml").write_text(f'[model]\nname = "{tiny_model}"\n{text}')
        return tmp_path / "run.toml"

    return config_file


@pytest.fixture(scope="module")
def allocator_url(services, tiny_model):
    with agents_service(tiny_model, services["allocator"].url):
        yield services["allocator"].url


def prompts_of(file, *overrides):
    config = load_config(file, overrides)
    check_inputs(config)
    inputs = Inputs(config)
    rows, _ = inputs.train_set().examples, inputs.eval_sets()
    return [prompt_of(config, example) for example in rows], inputs.warnings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[agent]\nmax_turns = 3", "give one of function, tools"),
        (FUNCTION + 'environment = "a.py:A"', "function and environment each make a whole agent"),
        (FUNCTION + "max_turn = 3", "did you mean agent.max_turns?"),
        (FUNCTION + "max_turns = 0", "agent.max_turns"),
        ('[agent]\nfunction = "agent.py"', "not file.py:function"),
        ('[agent]\nenvironment = "http://127.0.0.1:9"', "write ws://"),
        ('[agent]\nenvironment = "absent.py:Game"', "there is no absent.py"),
        (FUNCTION + 'chat_template = "absent.jinja"', "there is no absent.jinja"),
        ('[agent]\nname = "theirs"\nworkers = 2', "workers cannot apply"),
        ('[agent]\ntools = "python"', "data.train: this is required"),
        ('[data]\ntrain = "seeds:5"', "are for an agent"),
        (FUNCTION + '[data]\ntrain = "seeds:many"', "write seeds:N"),
        (FUNCTION + "[rewards.short]\noverlong_buffer = 5", "takes token_counts"),
    ],
)
def test_a_bad_agent_section_is_explained(write, text, cause):
    with pytest.raises(VigorError) as error:
        check_inputs(load_config(write(text)))
    assert cause in str(error.value)


def test_the_service_gets_the_configs_settings_and_files(write, tmp_path):
    command = ["python", "agent.py", "--title", "it's two words", "x" * 300]
    agent = f"[agent]\ncommand = {json.dumps(command)}\nworkers = 3\nkeep_reasoning = false\n"
    data = "[data]\nchat_template_kwargs = { enable_thinking = false }"
    config = load_config(write(f"trust_remote_code = true\n{agent}{data}"))
    words = agents_launch(config, 9, "mine", ["http://127.0.0.1:1"], []).command
    settings = parse_settings("agents", words[words.index("agents") + 1 :])
    assert shlex.split(settings.command) == ["python", str(tmp_path / "agent.py"), *command[2:]]
    assert settings.chat_template_kwargs == {"enable_thinking": False}
    assert (settings.name, settings.workers, settings.keep_reasoning) == ("mine", 3, False)
    assert settings.trust_remote_code


def test_rows_keep_their_answers_and_need_neither_answer_nor_prompt(write):
    rows = [
        {"question": "1 + 1?", "answer": 2, "context": "For the agent."},
        {"prompt": "Fix it.", "tools": ["grep"]},
        {"Level": 1},
        {"level": 2},
        {"level": 2},
        {"answer": {"city": "Oslo"}},
    ]
    prompts, warnings = prompts_of(write(f'system_prompt = "Be brief."\n{FUNCTION}', rows))
    assert [prompt.task.type for prompt in prompts] == ["math", *["episode"] * 4]
    assert [prompt.agent.data for prompt in prompts] == rows[:4] + rows[5:]
    said = [[message.content for message in prompt.messages] for prompt in prompts]
    assert said[:3] == [["Be brief.", "1 + 1?"], ["Be brief.", "Fix it."], ["Be brief."]]
    assert len(warnings) == 2
    assert "row 5: left out, repeats" in warnings[0]
    assert "row 6: kept, but only the agent can score it" in warnings[1]


def test_an_environment_needs_no_file_and_no_usual_column(write):
    prompts, warnings = prompts_of(write(FUNCTION), "--data.eval=seeds:3")
    assert (len(prompts), prompts[0].messages, prompts[0].agent.data) == (1000, [], {})
    assert not warnings
    prompts, warnings = prompts_of(
        write(FUNCTION, "Levels;\n\nlevel;goal\n1;a,b\n"), "--data.eval=rows"
    )
    assert [prompt.agent.data for prompt in prompts] == [{"level": "1", "goal": "a,b"}]
    assert "also in data.train" in warnings[0]
    prompts, _ = prompts_of(write(FUNCTION, "My games,\nquestion,level\nReady?,1\n"))
    assert [prompt.agent.data for prompt in prompts] == [{"question": "Ready?", "level": "1"}]


def test_tools_give_no_reward_so_their_rows_need_answers(write):
    with pytest.raises(VigorError, match="Rows with no answer need a function"):
        prompts_of(write('[agent]\ntools = "python"', [{"question": "Why?"}]))


def test_a_resume_notices_another_agent_or_other_rows(write, tmp_path):
    def begin(agent, rows):
        config = load_config(write(agent, rows))
        (tmp_path / "agent.py").write_text(f"# launch {next(launches)}")
        return folder.begin(config, Inputs(config).train_set().fingerprint)[1]

    folder, launches = RunFolder(tmp_path), iter(range(9))
    folder.checkpoints.steps = lambda: [1]
    folder.checkpoints.prune = lambda keep: None
    for agent in (FUNCTION, '[agent]\ncommand = ["python", "agent.py", "--api-key", "hush"]'):
        begin(agent, [{"level": 1}])
        (warning,) = begin(agent, [{"level": 1}])
        assert warning.startswith("the file of the agent agent.py")
    assert "hush" not in folder.config.read_text()
    with pytest.raises(VigorError, match="have changed"):
        begin(FUNCTION, [{"level": 2}])


def test_a_traceback_is_shown_once_as_lines(capsys):
    trace = ': KeyError\nTraceback (most recent call last):\n  File "a.py"\nKeyError\x1b'
    Display().warn(f"row-1{trace}", f"row-2{trace}")
    assert capsys.readouterr().err.splitlines() == [
        "warning: row-1: KeyError",
        "  Traceback (most recent call last):",
        '    File "a.py"',
        "  KeyError\\x1b",
        "warning: row-2: KeyError",
    ]


def test_the_example_is_a_game_that_needs_its_feedback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not main(["init", "--agent", "game"])
    monkeypatch.chdir("game")
    assert load_config("train.toml").agent.environment == f"{tmp_path}/game/game.py:Game"
    exec((tmp_path / "game/game.py").read_text(), game := {})
    openings, colors = set(), set()
    for seed in range(50):
        openings.add((played := game["Game"]()).reset(seed, {}))
        clue, reward, is_over = played.step("Purple")
        assert (reward, is_over) == (0, False)
        (color,) = (c for c, things in game["THINGS"].items() if any(t in clue for t in things))
        assert played.step(color.title())[1:] == (1, True)
        colors.add(color)
    assert (len(openings), len(colors)) == (1, 6)


def test_the_manuals_config_makes_episodes(write, tiny_model):
    file = write(FUNCTION, [{"question": "Guess my word.", "word": "red"}])
    file.write_text(examples("docs/agents.md", "toml")[0])
    (prompt,), warnings = prompts_of(file, f"--model.name={tiny_model}", "--data.train=rows")
    assert (prompt.task.type, prompt.agent.data["word"], warnings) == ("episode", "red", [])


def test_a_run_trains_on_episodes_and_reports_them(write, allocator_url):
    run = Experiment(write(SERVED), allocator_url).train(
        "run", "--data.eval=seeds:3", "--replay.updates=1"
    )
    first, last = steps(run)
    assert (last["turns"], last["ends"], last["replay_updates"]) == (5, {"done": 8}, 1)
    assert last["rewards"]["style"] == 0.25
    assert 5 * 8 <= last["tokens"] <= 3 * 5 * 8
    assert first["grad_norm"] > 0 and last["logprob_gap_max"] < 1e-4
    assert last["eval"]["eval"]["turns"] == 5
    sample = run.samples.read()[0]
    assert [turn["parent"] for turn in sample["turns"]] == [None, 0, 0, 1, None]
    assert sample["prompt"].startswith("<s>user\nGame ")
    assert sample["turns"][2]["context"].endswith("<s>user\nRight.</s><s>assistant\n")
    assert len(shown_run(run)["groups"]["listed"][0]["rollouts"][0]["turns"]) == 5


def test_the_trainer_scores_episodes_as_the_engine_sampled_them(allocator_url, tiny_model):
    with Client(allocator_url) as client:
        client.set_policy({"version": 0, "run": "gap", "path": str(tiny_model)})
        assert_trainer_scores_as_engines_did(client, tiny_model, tolerance=1e-4)


@pytest.mark.parametrize("prompts", [1, 2])
def test_an_agent_that_always_raises_stops_the_run(write, allocator_url, prompts):
    file = write(SERVED, [{"raises": n} for n in range(1, 9)])
    with pytest.raises(VigorError, match=r'(?s)2 of 2 prompts failed.*return \{\}\["missing"\]'):
        Experiment(file, allocator_url).train("run", "--run.steps=9", f"--batch.prompts={prompts}")


def test_an_agent_that_raises_on_some_rows_is_diagnosed(write, allocator_url, capsys):
    rows = [{"n": n, "pays": 1, "raises": n % 4 == 0} for n in range(16)]
    flags = ["--run.steps=1", "--batch.prompts=16", "--strategy.rollouts=2"]
    found = diagnosed(Experiment(write(SERVED, rows), allocator_url).train("run", *flags))
    assert found["failed_prompts"].evidence == "4 of 16 prompts in the last step had an error."
    out, err = capsys.readouterr()
    assert "  4 of 16 prompts failed  " in out
    assert err.count('return {}["missing"]') == 1 and "Have the agent catch" in err


@pytest.mark.parametrize(
    ("pays", "tokens", "is_told"), [(0, 8, True), (0, 2, False), (1, 8, False)]
)
def test_turns_that_are_cut_off_are_diagnosed_unless_they_are_moves_or_succeed(
    write, allocator_url, pays, tokens, is_told
):
    file = write(SERVED, [{"n": n, "pays": pays} for n in range(8)])
    flags = ["--run.steps=1", "--batch.prompts=8", f"--sampling.max_tokens={tokens}"]
    run = Experiment(file, allocator_url).train("run", *flags)
    (line,) = steps(run)
    assert line["truncated"] == 0 and line["truncated_turns"] > 0.85
    found = diagnosed(run)
    assert ("cut_off" in found) == is_told
    if is_told:
        assert found["cut_off"].title == "Most turns are cut off"
        assert found["cut_off"].advice[0].startswith("Raise sampling.max_tokens from 8")


@pytest.mark.parametrize("row", [{}, {"question": "1 + 1?", "answer": "2"}])
def test_an_agent_whose_win_misses_the_threshold_is_named(write, allocator_url, capsys, row):
    file = write(SERVED, [row | {"n": n, "pays": 0.8} for n in range(2)])
    Experiment(file, allocator_url).train("run", "--run.steps=1")
    source = "the agent or the task" if row else "the agent"
    assert f"no reward from {source} reached batch.success_threshold (1)" in capsys.readouterr().err


def test_a_command_starts_the_agent_and_shows_its_own_errors(write, services, tmp_path):
    program = (
        "import json, os, urllib.request as web\n"
        "body = json.dumps({'messages': [{'role': 'user', 'content': 'Hi'}]}).encode()\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "url = os.environ['OPENAI_BASE_URL'] + '/chat/completions'\n"
        "web.urlopen(web.Request(url, body, headers))\n"
        "print(0.5)"
    )
    (tmp_path / "program.py").write_text(program)
    rest = "workers = 1\n[data]\neval = 'seeds:2'\n[sampling]\nmax_tokens = 2"
    flags = [f"--allocator.url={services['allocator'].url}", f"--run.dir={tmp_path / 'run'}"]
    file = write(f"[agent]\ncommand = {json.dumps([sys.executable, 'program.py'])}\n{rest}")
    scored = vigor("eval", file, "--json", f"--output={tmp_path / 'out.jsonl'}", *flags)
    assert json.loads(scored.stdout)["eval_reward"] == 0.5, scored.stderr
    line = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert line["turns"][0][0]["context"] == line["prompt"] == "<s>user\nHi</s><s>assistant\n"

    file = write(FUNCTION + rest)
    (tmp_path / "agent.py").write_text("import no_such_package")
    failed = vigor("eval", file, *flags)
    assert failed.returncode == 1
    assert "No module named 'no_such_package'" in failed.stderr.splitlines()[0]
    assert 'agent.py", line 1' in failed.stderr
