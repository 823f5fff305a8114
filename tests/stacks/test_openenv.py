"""The environment loop against a real OpenEnv server."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Server, free_port
from vigor_agents import Episode
from vigor_agents.loops.environment import EnvironmentLoop


def openenv_server(action):
    command = [sys.executable, Path(__file__).with_name("openenv_server.py"), port := free_port()]
    env = {"PYTHONPATH": str(ROOT / ".cache/openenv")}
    return Server([*command, action], port, env, ready_path="/health")


def play(server, replies, secret):
    """The episode's reward, and what the model was shown before each reply."""
    shown, left = [], iter(replies)

    class Scripted(Episode):
        def chat(self, messages):
            shown.append(messages[-1]["content"])
            return {"role": "assistant", "content": next(left)}

    episode = Scripted("", "", "", [], {"secret": secret, "unknown": 0}, seed=3)
    return EnvironmentLoop(server.url.replace("http", "ws"))(episode), shown


def test_episodes_take_turns_at_one_session_and_the_servers_death_is_an_outage():
    with openenv_server("text") as server, ThreadPoolExecutor() as threads:
        outcomes = threads.map(lambda secret: play(server, ["0", str(secret)], secret), [1, 2, 3])
        assert list(outcomes) == [(1.0, ["Guess. Seed 3.", "No."])] * 3

        def replies():
            server.kill()
            yield "0"

        with pytest.raises(ConnectionError):
            play(server, replies(), 1)


def test_a_structured_action_is_asked_for_as_json_and_mistakes_go_back_to_the_model():
    with openenv_server("json") as server:
        reward, shown = play(server, ["five", '{"number": "x"}', 'So: {"number": 5}'], 5)
    assert reward == 1.0
    assert '"required": ["number"]' in shown[0] and "metadata" not in shown[0]
    assert "no JSON object" in shown[1] and shown[2].startswith("error: number: Input should be")
