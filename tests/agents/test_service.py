"""A real agents service, with real client libraries, before scripted replies."""

import contextlib
import signal
import sys
import time

import httpx
import psutil
import pytest

from tests.support.commands import wait_until_gone
from tests.support.example_agents import user
from tests.support.processes import vigor_server, wait_until
from tests.support.scripted_allocator import tool_call

EXAMPLES = "tests/support/example_agents.py"
SOLVE = f"{EXAMPLES}:solve"


@pytest.fixture(scope="module")
def service(agents_server):
    env = {"VIGOR_API_KEY": "secret"}
    with (
        vigor_server("verifier", "--workers", 1, env=env) as verifier,
        agents_server(
            "--function", SOLVE, "--verifier", verifier.url, "--max-body-mb", 1, env=env
        ) as server,
    ):
        yield server


@pytest.fixture
def play(service, allocator):
    def assign(agent, replies=(), limits=None, **data):
        return allocator.assign(replies, {"agent": agent, **data}, **limits or {})

    return assign


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", ["openai_tools", "openai_responses", "anthropic_tools"])
def test_unmodified_clients_call_tools_and_history_is_only_appended_to(play, agent, stream):
    calls = tool_call("weather", city="Oslo", days=2) + tool_call("weather", city="Rome", days=2)
    episode = play(agent, [f"<think>Hm.</think>{calls}</s>", "Wet.</s>"], stream=stream)
    result = episode.result()
    assert (result["error"], result["text"], result["end"]) == (None, "Wet.", "done")
    assert result["turns"] == list(episode.turns)
    assert episode.parents() == [None, 0]
    results = "\n<s>tool\nOslo: rain</s>\n<s>tool\nRome: rain</s>\n<s>assistant\n"
    assert episode.contexts()[1] == results


def test_an_agent_framework_runs_unmodified(play):
    replies = ["Thought: add\n<code>print(6 * 7)</code>", "<code>final_answer(42)</code>"]
    episode = play("framework", replies)
    result = episode.result()
    assert (result["error"], result["text"], len(result["turns"])) == (None, "42", 2)
    assert "42" in episode.contexts()[1].rpartition("Observation")[2]


def test_a_clients_retry_gets_the_turn_that_it_first_asked_for(play):
    episode = play("impatient", [(1.5, "slow</s>")], retries=8)
    result = episode.result()
    assert (result["reward"], len(result["turns"]), len(episode.turns)) == (1, 1, 1)


def test_an_agent_that_scores_its_own_impatience_is_tried_again(play):
    result = play("impatient", [(1.8, "slow</s>")], retries=0).result()
    assert result["retry"] and result["reward"] is None
    assert "stopped waiting" in result["error"]


def test_a_long_wait_trips_neither_the_clients_timeout_nor_the_episodes(play):
    limits = {"timeout_s": 4}
    result = play("patient", [(4.3, "late</s>")], limits).result()
    assert (result["end"], result["text"]) == ("done", "late")


def test_an_allocators_passing_failure_is_invisible(play):
    result = play("scripted", [503, 500, "a</s>"], requests=[{"messages": [user("Hi")]}]).result()
    assert (result["error"], result["text"]) == (None, "a")


def test_edits_compaction_and_repeats_make_branches(play):
    first = [user("Hi"), said("a"), user("Go")]
    conversations = [
        [user("Hi")],
        first,
        [*first, said("edited"), user("Go")],
        [user("Summary")],
        first,
    ]
    episode = play(
        "scripted", ["a</s>", "b</s>"], requests=[{"messages": m} for m in conversations]
    )
    assert len(episode.result()["turns"]) == 5
    assert episode.parents() == [None, 0, 0, None, 0]
    assert "edited" in episode.contexts()[2]
    assert [turn["repeat"] for turn in episode.turns.values()] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("returned", "reward", "text"),
    [(True, 1.0, "ok"), ({"a": 1, "b": 0.5}, {"a": 1, "b": 0.5}, "ok"), ("42", None, "42")],
)
def test_what_an_agent_returns(play, returned, reward, text):
    result = play("scripted", requests=[{"messages": [user("Hi")]}], returns=returned).result()
    assert (result["reward"], result["text"]) == (reward, text)


@pytest.mark.parametrize(
    ("options", "returned", "cause"),
    [
        ({}, [1], "returned [1], which is not a finite number"),
        ({}, {"style": "good"}, "part 'style' is 'good'"),
        ({}, None, "returned no reward"),
        ({"n": 2}, 1, "n must be 1"),
        ({"response_format": {"type": "json_object"}}, 1, "would constrain sampling"),
        ({"messages": [user([{"type": "image_url"}])]}, 1, "only text"),
        ({"messages": 5}, 1, "$.messages"),
        (None, 1, "never called its endpoint"),
    ],
)
def test_a_mistake_is_named_and_gives_no_reward(play, options, returned, cause):
    requests = [] if options is None else [{"messages": [user("Hi")]} | options]
    limits = {"needs_reward": True}
    result = play("scripted", [], limits, requests=requests, returns=returned).result()
    assert cause in result["error"] and not result["retry"] and result["reward"] is None


def test_an_agent_that_raises_shows_its_own_traceback(play):
    error = play("raises").result()["error"]
    assert error.startswith("KeyError: 'missing'") and "example_agents.py" in error
    assert "vigor_agents" not in error


def test_a_lost_connection_is_an_outage(play):
    assert play("loses_its_database").result()["retry"]


@pytest.mark.parametrize(
    ("replies", "limits", "end", "turns"),
    [
        ([], {"max_turns": 3}, "max_turns", 3),
        ([], {"max_tokens": 60}, "max_tokens", 2),
        (["a</s>", 413], {}, "max_tokens", 1),
    ],
)
def test_a_limit_ends_an_episode_that_is_still_graded(play, replies, limits, end, turns):
    result = play("endless", replies, limits).result()
    assert (result["error"], result["end"], len(result["turns"])) == (None, end, turns)
    assert result["finish_reason"] == "length"


def test_an_agent_that_compacts_an_overflowing_history_is_not_cut_off(play):
    result = play("compacts", ["a</s>", 413, "b</s>"]).result()
    assert (result["end"], result["finish_reason"], result["text"]) == ("done", "stop", "b")


def test_leases_are_not_renewed_at_every_claim(play, allocator):
    began, before = time.monotonic(), allocator.renewals
    play("scripted", [(1, "a</s>")], requests=[{"messages": [user("Hi")]}]).result()
    assert allocator.renewals - before <= 2 + 2 * (time.monotonic() - began)


@pytest.mark.parametrize("agent", ["spins", "sleeps"])
def test_an_agent_that_stalls_is_stopped_and_graded(play, agent, tmp_path):
    result = play(agent, [], {"timeout_s": 1}, stopped=str(tmp_path / "stopped")).result()
    assert (result["error"], result["end"], len(result["turns"])) == (None, "timeout", 1)
    wait_until((tmp_path / "stopped").exists, "the agent to stop")


def test_a_timeout_in_a_shared_worker_that_froze_is_played_again(play, tmp_path):
    play("raises").result()
    result = play("freezes_once", [], {"timeout_s": 2}, frozen=str(tmp_path / "frozen")).result()
    assert (result["end"], result["reward"]) == ("done", 1)


def test_a_lost_episode_is_stopped(play, tmp_path):
    episode = play("sleeps", stopped=str(tmp_path / "stopped"))
    wait_until(lambda: episode.turns, "the first turn")
    episode.is_lost = True
    wait_until((tmp_path / "stopped").exists, "the agent to stop")
    assert episode.results.empty()


def test_a_refused_turn_is_no_reward_though_the_agent_swallows_it(play, tmp_path):
    result = play("swallows_errors", ["a</s>", 422], started=str(tmp_path / "started")).result()
    assert result["reward"] is None and "refused a turn" in result["error"]


def test_an_async_agent_that_blocks_stalls_no_other(play, tmp_path):
    blocked = play("blocks", until=str(tmp_path / "go"))
    wait_until(lambda: blocked.turns, "the first turn")
    assert play("endless", [], {"max_turns": 2}).result()["end"] == "max_turns"
    (tmp_path / "go").touch()
    assert blocked.result()["error"] is None


def test_only_an_episodes_key_opens_the_gateway_and_no_agent_sees_the_services(play, service):
    headers = {"authorization": "Bearer secret"}
    url = f"{service.url}/v1/chat/completions"
    assert httpx.post(url, json={"messages": [user("Hi")]}, headers=headers).status_code == 401
    assert play("shows_its_keys").result()["text"] == ""


def test_typed_tools_run_and_the_models_mistakes_go_back_to_it(play):
    calls_and_results = [
        (tool_call("add", a="2", b=3), "5"),
        (tool_call("add", a="two"), "error: a: Input should be a valid integer"),
        (tool_call("subtract"), "error: there is no tool 'subtract'"),
        (tool_call("gold", json=True), '{"gold":9,"share":1.0}'),
        (tool_call("gold", json=False), "error: ZeroDivisionError"),
        (tool_call("python", code="print(6 * 7); 1 / 0"), "42\nTraceback"),
        (tool_call("python", code="print('x' * 99_000)"), "characters left out"),
        (tool_call("awkward", kind="exit"), "error: SystemExit: 2"),
        (tool_call("awkward", kind="half"), r"['\ud83d']"),
        (tool_call("awkward", kind="bytes"), r"b'\xff'"),
        (tool_call("awkward", kind="nul"), "a\0b"),
    ]
    replies = [f"{call}</s>" for call, _ in calls_and_results]
    tools = [f"{EXAMPLES}:add", f"{EXAMPLES}:gold", f"{EXAMPLES}:awkward", "python"]
    episode = play("supplied", [*replies, "Done.</s>"], spec={"tools": tools}, gold=9)
    assert episode.result()["text"] == "Done."
    first, *later = episode.contexts()
    assert '"description": "Adds two lengths."' in first and '"enum": ["m", "km"]' in first
    assert "episode" not in first
    for context, (_, result) in zip(later, calls_and_results, strict=True):
        assert result in context


@pytest.mark.parametrize(
    ("reward", "max_turns", "total", "end"),
    [(0.5, 9, 1.5, "done"), ({"a": -1}, 2, {"a": -2}, "max_turns"), (None, 9, None, "done")],
)
def test_an_environments_rewards_add_up(play, tmp_path, reward, max_turns, total, end):
    episode = play(
        "supplied",
        ["go</s>", "go</s>", "stop</s>"],
        {"max_turns": max_turns},
        spec={"environment": f"{EXAMPLES}:Counter"},
        reward=reward,
        closed=str(tmp_path / "closed"),
    )
    result = episode.result()
    assert (result["reward"], result["end"]) == (total, end)
    assert episode.contexts()[:2] == [
        "<s>user\nHi\n\nSeed 7.</s>\n<s>assistant\n",
        "\n<s>user\nAgain.</s>\n<s>assistant\n",
    ]
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize(
    ("last", "reward", "total", "end"),
    [("stop", None, 0, "done"), ("stop", {}, 0, "done"), ("huge", -1, -3, "max_tokens")],
)
def test_no_reply_gets_an_environments_episode_dropped(play, last, reward, total, end):
    spec, replies = {"environment": f"{EXAMPLES}:Awkward"}, ["</s>", "half</s>", f"{last}</s>"]
    episode = play("supplied", replies, {"needs_reward": True}, spec=spec, reward=reward)
    result = episode.result()
    assert (result["error"], result["reward"], result["end"]) == (None, total, end)
    assert episode.parents() == [None, 0, 1] and "half ?" in episode.contexts()[2]


def test_the_time_that_programs_run_is_the_agents_own(play):
    sleeps = tool_call("python", code="import time; time.sleep(0.7)")
    spec, limits = {"tools": ["python"]}, {"timeout_s": 2}
    result = play("supplied", [f"{sleeps * 5}</s>"], limits, spec=spec).result()
    assert (result["error"], result["end"], len(result["turns"])) == (None, "timeout", 1)


PROGRAM = """
import json, os, subprocess, sys, urllib.request
row = json.load(sys.stdin)
body = json.dumps({"messages": json.load(open(os.environ["EPISODE_MESSAGES"]))}).encode()
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, key)).read()
open(row["pid_file"], "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
exec(row["then"])
"""


@pytest.mark.parametrize(
    ("then", "limits", "expected"),
    [
        ("print('working'); print(0.5)", {"needs_reward": True}, {"reward": 0.5}),
        ("print(42)", {}, {"reward": None, "text": "42"}),
        ("sys.exit('no')", {}, {"error": "the agent's program ended with status 1\nno"}),
        ("sys.exit(75)", {}, {"retry": True}),
        ("os.kill(os.getpid(), 9)", {}, {"retry": True}),
        ("import time; time.sleep(600)", {"timeout_s": 4}, {"end": "timeout"}),
    ],
)
def test_a_command_is_an_agent_and_leaves_no_process(play, tmp_path, then, limits, expected):
    spec, pid_file = {"command": [sys.executable, "-Sc", PROGRAM]}, tmp_path / "pid"
    result = play("supplied", [], limits, spec=spec, then=then, pid_file=str(pid_file)).result()
    assert {key: result[key] for key in expected} == expected
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until_gone([psutil.Process(int(pid_file.read_text()))])


def test_workers_that_die_or_freeze_cost_only_the_culprits_an_attempt(
    agents_server, allocator, tmp_path
):
    def assign(agent, **data):
        return allocator.assign([], {"agent": agent, **data}, agent="frail")

    with agents_server("--function", SOLVE, "--name", "frail", "--frozen-s", 3) as server:
        bystander = assign("blocks", until=str(tmp_path / "go"))
        wait_until(lambda: bystander.turns, "the first turn")
        culprits = [assign("kills_its_process", how=how) for how in ("exit", "freeze")]
        died, froze = (culprit.result() for culprit in culprits)
        assert died["retry"] and "status 3" in died["error"]
        # As with a calculator that the policy asks for 9**9**9.
        assert (froze["error"], froze["end"], len(froze["turns"])) == (None, "timeout", 1)
        (tmp_path / "go").touch()
        assert bystander.result()["error"] is None
        assert len(bystander.turns) == 1

        # A shutdown turns calls away, which this agent would score as 0.
        swallower = assign("swallows_errors", started=str(tmp_path / "started"))
        swallower.replies += [(0.05, "a</s>")] * 1000
        swallower.assignment["limits"]["max_turns"] = 1000
        wait_until(lambda: swallower.turns, "the first turn")
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.signal(signal.SIGTERM)
        server.process.wait(timeout=60)
        wait_until_gone(children)
        assert swallower.results.empty()
