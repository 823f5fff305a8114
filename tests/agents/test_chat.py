"""Messages to tokens and back, on the chat templates of real model families."""

import asyncio
import gc
import re
import time
import weakref
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.support.scripted_allocator import tool_call, tool_tokenizer
from vigor_agents.chat.messages import ChatMessage, ChatRequest
from vigor_agents.chat.model import ChatModel
from vigor_agents.errors import Refusal
from vigor_agents.gateway.openai_responses import ResponsesRequest
from vigor_agents.loops.spec import AgentSpec, load_agent
from vigor_agents.play import Play
from vigor_proto import VigorError
from vigor_proto.episodes import Assignment, EpisodeLimits, TurnReply

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "N."}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F.", "parameters": PARAMETERS}}
]
HI, GO = ChatMessage("user", "Hi"), ChatMessage("user", "Go")
XML_CALL = "<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"


def family(name, *stops):
    source = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tool_tokenizer(source)
    spellings = re.findall(r"<[|｜][^<>\s'\"]+>|<\w+_of_turn>|\[/?[A-Z_]+\]", source)
    tokenizer.add_tokens([AddedToken(each, special=True) for each in sorted(set(spellings))])
    return ChatModel(tokenizer, tokenizer.convert_tokens_to_ids(["</s>", *stops]), {})


@pytest.fixture(scope="module")
def model():
    return ChatModel(tool_tokenizer(), [2], {})


class Chat:
    """An episode whose sampled texts are given."""

    def __init__(self, model, *, keep_reasoning=True, **given):
        limits = EpisodeLimits(**given)
        assignment = Assignment(
            id="e", attempt=0, seed=0, messages=[], data=0, limits=limits, needs_reward=0
        )
        self.play = Play(assignment, model, self._generate, keep_reasoning=keep_reasoning)
        self._renderer, self.sequences = model.renderer, []

    async def ask(self, sampled, messages, tools=(), **options):
        self._sampled, request = sampled, ChatRequest(messages, list(tools), **options)
        call = self.play.call(request, is_retry=False, idempotency_key=None)
        return (await self.play.reply(call, request)).message

    async def _generate(self, _, turn):
        self.is_root = turn.parent is None
        before = [] if self.is_root else self.sequences[int(turn.parent)]
        self.context = self._renderer.decode(before + turn.context_ids)
        token_ids = self._renderer.encode(self._sampled)
        self.sequences.append(before + turn.context_ids + token_ids)
        return TurnReply(id=str(len(self.sequences) - 1), token_ids=token_ids, finish_reason="stop")


@pytest.mark.parametrize("is_cut_off", [False, True])
@pytest.mark.parametrize(
    ("name", "sampled", "stop"),
    [
        ("smollm2", "Yes", "<|im_end|>"),
        ("qwen2_5", "Yes", "<|im_end|>"),
        ("llama3_1", "Yes", "<|eot_id|>"),
        ("gemma3", "Yes", "<end_of_turn>"),
        ("phi4", "Yes", "<|im_end|>"),
        ("mistral", " Yes", "</s>"),
        ("glm4moe", "\n<think></think>\nYes", "<|user|>"),
    ],
)
async def test_appending_writes_what_the_template_would(name, sampled, stop, is_cut_off):
    model = family(name, *[stop] * (name == "glm4moe"))
    chat = Chat(model)
    reply = await chat.ask(sampled + stop * (not is_cut_off), [HI])
    await chat.ask("", [HI, reply, GO])
    assert not chat.is_root and reply.content.strip() == "Yes"
    assert chat.context == model.renderer.text([HI, ChatMessage("assistant", "Yes"), GO], [], {})


@pytest.mark.parametrize(
    ("name", "sampled", "stop"),
    [
        (
            "qwen2_5",
            '<tool_call>\n{"name": "f", "arguments": {"n": 3}}\n</tool_call>',
            "<|im_end|>",
        ),
        ("qwen3_coder", XML_CALL, "<|im_end|>"),
        ("qwen3_5_think", f"Hm.\n</think>\n\n{XML_CALL}", "<|im_end|>"),
        ("llama3_1", '{"name": "f", "parameters": {"n": 3}}', "<|eot_id|>"),
        ("glm4moe", f"\n<think>Hm.</think>\n{GLM_CALL}", "<|observation|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"n": 3}', "</s>"),
    ],
)
async def test_each_familys_tool_calls_are_read_and_their_results_appended(name, sampled, stop):
    model = family(name, stop)
    chat = Chat(model)
    reply = await chat.ask(sampled + stop, [HI], TOOLS)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, reply.content.strip()) == ("f", {"n": 3}, "")
    messages = [HI, reply, ChatMessage("tool", "nine", tool_call_id=call.id)]
    await chat.ask("", messages, TOOLS)
    assert not chat.is_root
    assert chat.context == model.renderer.text(messages, TOOLS, {})


async def test_a_template_that_drops_tools_is_refused():
    with pytest.raises(Refusal, match="drops tools"):
        await Chat(family("smollm2")).ask("", [HI], TOOLS)


@pytest.mark.parametrize(
    "sampled",
    [
        '<tool_call>{"name": "f", "argu',
        "<tool_call>[1]</tool_call>",
        tool_call(5, n=3),
        tool_call("f", n="\ud83d"),
        tool_call("f", n=float("nan")),
        tool_call("f", n="N").replace('"N"', "[" * 65 + "]" * 65),
    ],
)
async def test_a_call_that_cannot_be_read_is_text(model, sampled):
    assert await Chat(model).ask(sampled, [HI], TOOLS) == ChatMessage("assistant", sampled)


@pytest.mark.parametrize(
    ("name", "opening", "repeated"),
    [
        ("qwen2_5", "a", " \n"),
        ("glm4moe", "a", " \n"),
        ("qwen3_coder", "a", " \n"),
        ("qwen3_coder", "<tool_call><function=f>", "<parameter=n>3"),
    ],
)
def test_a_reply_that_repeats_itself_is_read_in_linear_time(name, opening, repeated):
    model = family(name, *["<|observation|>"] * (name == "glm4moe"))
    parser, request = model.parser, ChatRequest([HI], TOOLS)
    assert not parser.why_no_tools
    began = time.thread_time()
    parser.parse(opening + repeated * (60_000 // len(repeated)) + "b", "", request, "")
    # It takes milliseconds, and 8 s if each repeat is searched to the end.
    assert time.thread_time() - began < 1


@given(st.lists(st.sampled_from(["<", "</s>", "<s>", "s>", "/", "<think>", "\ufdd0", "a"])))
def test_text_from_a_user_or_a_tool_never_becomes_a_control_token(model, pieces):
    def control_tokens(text):
        messages = [ChatMessage("user", text), ChatMessage("tool", text)]
        tools = [{"function": {"name": "f", "parameters": {text: text}}}]
        token_ids = model.renderer.root(ChatRequest(messages, tools))
        assert model.renderer.decode(token_ids).count(text.replace("\ufdd0", "")) >= 4
        return [token for token in token_ids if not 3 <= token < 259]

    assert control_tokens("".join(pieces)) == control_tokens("")


@pytest.mark.parametrize("keep_reasoning", [True, False])
async def test_reasoning_stays_in_the_context_unless_the_template_is_to_decide(keep_reasoning):
    chat = Chat(family("qwen3"), keep_reasoning=keep_reasoning)
    reply = await chat.ask(f"<think>\nAha.\n</think>\n\n{tool_call('f')}<|im_end|>", [HI], TOOLS)
    # As most clients do, these leave the reasoning out.
    messages = [HI, ChatMessage("assistant", "", "", reply.tool_calls), ChatMessage("tool", "9")]
    await chat.ask("Nine.<|im_end|>", messages, TOOLS)
    assert not chat.is_root
    await chat.ask("", [*messages, ChatMessage("assistant", "Nine."), GO], TOOLS)
    assert ("Aha." in chat.context) == (not chat.is_root) == keep_reasoning


async def test_a_reply_that_the_template_cannot_write_again_is_appended_to():
    chat = Chat(family("mistral_medium_3_5"), keep_reasoning=False)
    messages = [HI, await chat.ask("<think>Hm.</think>a</s>", [HI]), GO]
    empty = await chat.ask("</s>", messages)
    await chat.ask("b</s>", [*messages, empty, GO])
    assert not chat.is_root


async def test_a_closed_episode_frees_its_history_without_the_garbage_collector(model):
    chat = Chat(model)
    await chat.ask("a", [HI])
    history = weakref.ref(chat.play._history)
    gc.disable()
    try:
        chat.play.close()
        assert history() is None
    finally:
        gc.enable()


async def test_a_context_past_the_allocators_limit_is_an_overflow(model, monkeypatch):
    monkeypatch.setattr("vigor_agents.play.MAX_SEQUENCE_TOKENS", 50, raising=False)
    with pytest.raises(Refusal, match="max_tokens"):
        await Chat(model).ask("", [ChatMessage("user", "x" * 50)])


async def test_a_prefill_and_a_stop_string_still_lead_on_to_the_next_turn(model):
    chat = Chat(model)
    reply = await chat.ask("1, 2]", [HI], prefill="[", stop=("]",))
    assert reply.content == "1, 2"
    await chat.ask("", [HI, ChatMessage("assistant", "[1, 2]"), GO])
    assert not chat.is_root and "assistant\n[1, 2]</s>\n<s>user\nGo" in chat.context


async def test_equal_requests_that_arrive_together_are_two_samples(model):
    chat = Chat(model)
    await chat.ask("a", [HI])
    request = ChatRequest([GO], [])
    calls = [chat.play.call(request, is_retry=False, idempotency_key=None) for _ in range(2)]
    first, second = [await chat.play.reply(call, request) for call in calls]
    assert first.id != second.id


async def test_no_turn_starts_after_the_timeout(model):
    chat = Chat(model, timeout_s=0.001)
    await chat.ask("a", [HI])
    chat.play.clock.start()
    await asyncio.wait_for(chat.play.must_stop.wait(), 60)
    with pytest.raises(Refusal, match="timeout_s"):
        await chat.ask("b", [GO])
    result = await chat.play.result(None)
    assert (result.end, result.text) == ("timeout", "a")


async def test_a_huge_text_is_refused_before_all_of_it_is_tokenized(model, monkeypatch):
    lengths, encode = [], model.renderer.encode
    monkeypatch.setattr(model.renderer, "encode", lambda t: lengths.append(len(t)) or encode(t))
    with pytest.raises(Refusal, match="max_tokens"):
        await Chat(model, max_tokens=50_000).ask("", [ChatMessage("tool", "x " * 10**6)])
    assert sum(lengths) < 100_000
    assert not model.renderer.is_surely_longer("<think>" * 1000, 1000)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole history"),
        ({"input": [{"type": "item_reference"}]}, "'item_reference'"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "would constrain sampling"),
    ],
)
def test_responses_refuses_what_it_would_otherwise_drop(fields, cause):
    with pytest.raises(Refusal, match=cause):
        msgspec.convert({"input": "Hi"} | fields, ResponsesRequest).request()


def untyped(x):
    return x


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"function": "solve"}, "not of the form"),
        ({"function": "missing.py:solve"}, "there is no file"),
        ({"function": "json:solve"}, "json has no 'solve'"),
        ({"function": "os:getcwd"}, "must take one argument"),
        ({"tools": ["tests.agents.test_chat:untyped"]}, "needs a name and a type for `x`"),
        ({"tools": ["python", "python"]}, "two tools have one name"),
        ({"environment": "pathlib:Path"}, "no method `reset`"),
        ({"command": ["no-such-program"]}, "was not found"),
    ],
)
def test_an_agent_that_cannot_be_loaded_says_why(spec, cause):
    none = {"function": None, "tools": [], "environment": None, "command": []}
    with pytest.raises(VigorError, match=cause):
        load_agent(AgentSpec(**none | spec))
