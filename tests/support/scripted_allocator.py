"""Stands in for an agents service's allocator, so that a test writes the model's replies."""

import asyncio
import hashlib
import itertools
import json
import queue
import threading
from dataclasses import dataclass, field

from aiohttp import web
from tokenizers import AddedToken

from tests.support.processes import free_port
from tools.gpu_check.tokenizer import byte_tokenizer

TOOL_TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tool_tokenizer(template=TOOL_TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    markup = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in markup])
    return tokenizer


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@dataclass
class ScriptedEpisode:
    assignment: dict
    replies: list
    """Each new turn takes the next: a text, a (seconds, text) pair, or a status."""
    turns: dict = field(default_factory=dict)
    results: queue.Queue = field(default_factory=queue.Queue)
    is_lost: bool = False

    def result(self):
        return self.results.get(timeout=120)

    def contexts(self):
        return [turn["context"] for turn in self.turns.values()]

    def parents(self):
        places = {key: place for place, key in enumerate(self.turns)}
        return [places.get(turn["parent"]) for turn in self.turns.values()]


class ScriptedAllocator:
    def __init__(self, tokenizer):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.renewals = 0
        self._tokenizer = tokenizer
        self._episodes, self._waiting, self._numbers = {}, {}, itertools.count()
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/episodes/claim", self._claim)
        app.router.add_post("/v1/episodes/{id}/turns", self._turn)
        app.router.add_post("/v1/episodes/{id}/result", self._result)
        self._loop, self._runner = (
            asyncio.new_event_loop(),
            web.AppRunner(app, shutdown_timeout=0.1),
        )
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", port).start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result(timeout=60)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def assign(self, replies=(), data=None, *, agent="agent", needs_reward=False, **limits):
        assignment = {
            "id": f"batch:{next(self._numbers)}",
            "attempt": 0,
            "seed": 7,
            "messages": [{"role": "user", "content": "Hi"}],
            "data": data,
            "limits": limits,
            "needs_reward": needs_reward,
        }
        self._episodes[assignment["id"]] = episode = ScriptedEpisode(assignment, list(replies))
        self._waiting.setdefault(agent, []).append(assignment)
        return episode

    async def _claim(self, request):
        claim = await request.json()
        self.renewals += bool(claim["held"])
        waiting = self._waiting.setdefault(claim["agent"], [])
        if not waiting:
            await asyncio.sleep(0.05)
        episodes = [waiting.pop(0) for _ in range(min(claim["free"], len(waiting)))]
        lost = [held for held in claim["held"] if self._episodes[held["id"]].is_lost]
        return web.json_response({"episodes": episodes, "lost": lost})

    async def _turn(self, request):
        episode, asked = self._episodes[request.match_info["id"]], await request.json()
        key = hashlib.sha256(json.dumps(asked | {"attempt": 0}).encode()).hexdigest()[:16]
        if key not in episode.turns:
            reply = episode.replies.pop(0) if episode.replies else "ok</s>"
            if isinstance(reply, int):
                return web.json_response({"detail": "scripted"}, status=reply)
            seconds, text = reply if isinstance(reply, tuple) else (0, reply)
            context = self._tokenizer.decode(asked["context_ids"])
            episode.turns[key] = asked | {"context": context, "text": text}
            await asyncio.sleep(seconds)
        text = episode.turns[key]["text"]
        has_stopped = text.endswith(("</s>", *asked["stop"]))
        return web.json_response(
            {
                "id": key,
                "token_ids": self._tokenizer.encode(text, add_special_tokens=False),
                "finish_reason": "stop" if has_stopped else "length",
            }
        )

    async def _result(self, request):
        self._episodes[request.match_info["id"]].results.put(await request.json())
        return web.Response(status=204)
