"""Agents, tools and environments for the tests. `solve` runs the one that its row names."""

import asyncio
import contextlib
import ctypes
import json
import os
import sys
import time
from pathlib import Path
from typing import Literal

from vigor_agents import EpisodeOver
from vigor_agents.loops.spec import AgentSpec, load_agent

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}}


def solve(episode):
    return globals()[episode.data["agent"]](episode)


def _openai(episode, **options):
    from openai import OpenAI

    return OpenAI(base_url=episode.base_url, api_key=episode.api_key, **options)


def user(text):
    return {"role": "user", "content": text}


async def openai_tools(episode):
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
    messages, tools = episode.messages, [{"type": "function", "function": WEATHER}]
    while True:
        asked = {"model": episode.model, "messages": messages, "tools": tools}
        if episode.data["stream"]:
            async with client.chat.completions.stream(**asked) as stream:
                reply = await stream.get_final_completion()
        else:
            reply = await client.chat.completions.create(**asked)
        messages.append(message := reply.choices[0].message)
        if reply.choices[0].finish_reason != "tool_calls":
            return message.content
        for call in message.tool_calls:
            city = json.loads(call.function.arguments)["city"]
            call.function.arguments = json.dumps({"days": 2, "city": city}, indent=1)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{city}: rain"})


def openai_responses(episode):
    from openai.types.responses import Response

    client, items = _openai(episode), episode.messages
    while True:
        asked = {"model": episode.model, "input": items, "tools": [{"type": "function", **WEATHER}]}
        if episode.data["stream"]:
            with client.responses.stream(**asked, instructions="Be brief.") as stream:
                reply = stream.get_final_response()
        else:
            reply = Response.model_validate(client.responses.create(**asked).to_dict())
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return reply.output_text
        items += reply.output
        for call in calls:
            result = f"{json.loads(call.arguments)['city']}: rain"
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def anthropic_tools(episode):
    from anthropic import Anthropic

    client = Anthropic(base_url=episode.base_url, api_key=episode.api_key)
    messages, tools = episode.messages, [{"name": "weather", "input_schema": {"type": "object"}}]
    while True:
        asked = {"model": episode.model, "messages": messages, "tools": tools, "max_tokens": 99}
        if episode.data["stream"]:
            with client.messages.stream(**asked) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**asked)
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": f"{use.input['city']}: rain"}
            for use in reply.content
            if use.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, user(results)]


def framework(episode):
    from smolagents import CodeAgent, OpenAIServerModel

    model = OpenAIServerModel(episode.model, api_base=episode.base_url, api_key=episode.api_key)
    return str(CodeAgent([], model, verbosity_level=-1).run(episode.messages[0]["content"]))


def impatient(episode):
    client = _openai(episode, timeout=1, max_retries=episode.data["retries"])
    with contextlib.suppress(Exception):
        client.chat.completions.create(model=episode.model, messages=episode.messages)
        return 1
    return 0


def patient(episode):
    client = _openai(episode, timeout=3.9, max_retries=0)
    reply = client.chat.completions.create(model=episode.model, messages=episode.messages)
    return reply.choices[0].message.content


def scripted(episode):
    """Sends each of the row's requests."""
    for request in episode.data["requests"]:
        episode.chat(**request)
    return episode.data.get("returns")


def endless(episode):
    messages = episode.messages
    while True:
        messages += [episode.chat(messages), user("More")]


def takes_turns(episode):
    """For the simulated engines. The row gives the number of turns, the tool's seconds, and after
    how many turns the history is dropped."""
    messages = episode.messages
    for turn in range(episode.data["turns"]):
        if turn % episode.data.get("remembers", 2**31) == 0:
            messages = messages[:1]
        if turn:
            time.sleep(episode.data.get("tool_s", 0))
            messages.append(user(f"The tool's result number {turn}."))
        messages.append(episode.chat(messages))
    return float(messages[-1]["content"].endswith("{42}"))


def compacts(episode):
    with contextlib.suppress(EpisodeOver):
        endless(episode)
    return episode.chat([user("Summary")])["content"]


def swallows_errors(episode):
    Path(episode.data["started"]).touch()
    with contextlib.suppress(Exception):
        endless(episode)
    return 0


async def blocks(episode):
    episode.chat(episode.messages)
    while not Path(episode.data["until"]).exists():
        time.sleep(0.05)


def spins(episode):
    episode.chat(episode.messages)
    try:
        while True:
            pass
    finally:
        Path(episode.data["stopped"]).touch()


async def sleeps(episode):
    episode.chat(episode.messages)
    try:
        await asyncio.sleep(600)
    finally:
        Path(episode.data["stopped"]).touch()


def raises(episode):
    episode.chat(episode.messages)
    return {}["missing"]


def loses_its_database(episode):
    episode.chat(episode.messages)
    raise RuntimeError("no database") from ConnectionRefusedError()


def kills_its_process(episode):
    episode.chat(episode.messages)
    if episode.data["how"] == "exit":
        os._exit(3)
    ctypes.PyDLL(None).sleep(600)  # Holds the GIL.


def freezes_once(episode):
    episode.chat(episode.messages)
    if not (marker := Path(episode.data["frozen"])).exists():
        marker.touch()
        ctypes.PyDLL(None).sleep(4)
    return 1


def shows_its_keys(episode):
    episode.chat(episode.messages)
    return " ".join(name for name in os.environ if name.startswith("VIGOR_") and "KEY" in name)


def supplied(episode):
    """One of the loops that come with the service."""
    spec = {"function": None, "tools": [], "environment": None, "command": []}
    return load_agent(AgentSpec(**spec | episode.data["spec"]))(episode)


def add(a: int, b: int = 1, unit: Literal["m", "km"] = "m") -> int:
    """Adds two lengths."""
    return a + b


async def gold(episode, json: bool) -> dict:
    return {"gold": episode.data["gold"], "share": 1 / json}


def awkward(kind: str) -> object:
    if kind == "exit":
        sys.exit(2)
    return {"half": ["\ud83d"], "bytes": b"\xff", "nul": "a\0b"}[kind]


class Awkward:
    """Shows text that is awkward to send, until it is told to stop."""

    def reset(self, seed, data):
        self.reward = data["reward"]
        return ""

    def step(self, text):
        shown = "x" * 2**20 if text == "huge" else "half \ud83d"
        return shown, self.reward, text == "stop"


class Counter:
    """Ends once it is told to stop."""

    def reset(self, seed, data):
        self.data = data
        return f"Seed {seed}."

    async def step(self, text):
        return "Again.", self.data["reward"], text == "stop"

    def close(self):
        Path(self.data["closed"]).touch()
