"""The examples of docs/agents.md and its reference page."""

import shlex

from tests.support.docs import example, examples
from tests.support.processes import VIGOR, Server, free_port, vigor_server
from tests.support.simulated_agents import save_simulated_tokenizer
from tests.support.simulated_engine import simulated_engine_process
from vigor_agents import Episode
from vigor_agents.loops.environment import EnvironmentLoop
from vigor_agents.loops.tools import ToolLoop

AGENT, TOOL, ENVIRONMENT = examples("docs/agents.md", "python")
SDK = example("docs/agents-reference.md", "from vigor_client")


def scripted(*replies):
    """An episode, and the last message before each reply."""
    shown, left = [], iter(replies)

    class Scripted(Episode):
        def chat(self, messages, **_):
            shown.append(messages[-1]["content"])
            return {"role": "assistant", "content": "", **next(left)}

    return Scripted("", "", "", [{"role": "user", "content": "Hi"}], {}, seed=0), shown


def test_the_tool(tmp_path):
    (tmp_path / "shop.py").write_text(TOOL)
    call = {"id": "1", "function": {"name": "price", "arguments": '{"item": "pear", "count": 2}'}}
    episode, shown = scripted({"tool_calls": [call]}, {})
    ToolLoop([f"{tmp_path}/shop.py:price"])(episode)
    assert shown == ["Hi", "1.5"]


def test_the_environment(tmp_path):
    (tmp_path / "digit_game.py").write_text(ENVIRONMENT)
    episode, shown = scripted(*({"content": str(digit)} for digit in range(10)))
    assert EnvironmentLoop(f"{tmp_path}/digit_game.py:Game")(episode) == 1
    assert shown[:2] == ["Hi\n\nGuess my digit.", "No."]


def test_the_service_and_the_sdk(tmp_path, capsys):
    (tmp_path / "agent.py").write_text(AGENT)
    command = example("docs/agents-reference.md", "vigor serve agents")
    command = command.replace("MODEL", str(save_simulated_tokenizer(tmp_path)))
    command = command.replace("agent.py", str(tmp_path / "agent.py"))
    with (
        simulated_engine_process() as engine,
        vigor_server("allocator", "--engine", engine.url) as allocator,
    ):
        arguments = shlex.split(command.replace("http://127.0.0.1:8700", allocator.url))[1:]
        with Server([*VIGOR, *arguments, "--workers", 1, "--port", port := free_port()], port):
            exec(SDK.replace("http://127.0.0.1:8700", allocator.url), names := {})
    (group,) = names["result"].groups
    assert {(len(r.turns), r.end, r.reward) for r in group.rollouts} == {(3, "done", 0)}
    assert len(capsys.readouterr().out.splitlines()) == len(group.rollouts)
