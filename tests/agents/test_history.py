from hypothesis import given
from hypothesis import strategies as st

from vigor_agents.chat.history import History, PastTurn
from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest

LETTER = st.sampled_from("ab")
REPLY = st.builds(ChatMessage, st.just("assistant"), LETTER, st.sampled_from(["", "x", "y"]))
MESSAGE = st.builds(ChatMessage, st.just("user"), LETTER) | REPLY
CUT, TOOLS = st.sampled_from([0, 0, 0, 1, 2, 99]), st.sampled_from([[], [], [], [{"name": "f"}]])
STEPS = st.lists(st.tuples(CUT, st.lists(MESSAGE, max_size=2), TOOLS, REPLY), max_size=12)


def turn_of(message, number):
    return PastTurn(ChatReply(str(number), message, False, None, 0, 0), None)


def slow_parent_of(request, past):
    def identities(messages):
        return [message.identity() for message in messages]

    found = None, request.messages
    for count, message in enumerate(request.messages, 1):
        for earlier, turn in reversed(past):
            conversation = identities([*earlier.messages, turn.reply.message])
            if (earlier.tools, conversation) == (
                request.tools,
                identities(request.messages[:count]),
            ):
                if message.reasoning not in ("", turn.reply.message.reasoning):
                    return found
                found = turn, request.messages[count:]
                break
    return found


@given(STEPS)
def test_the_parent_is_the_one_that_a_search_of_all_turns_finds(steps):
    history, past, messages = History(), [], []
    for number, (cut, added, tools, reply) in enumerate(steps):
        request = ChatRequest([*messages[: max(0, len(messages) - cut)], *added], tools)
        assert history.parent_of(request) == slow_parent_of(request, past)
        history.add(request, turn := turn_of(reply, number))
        past.append((request, turn))
        messages = [*request.messages, reply]


def test_a_turn_looks_up_only_its_new_messages(monkeypatch):
    looked_up, identity = [], ChatMessage.identity
    monkeypatch.setattr(ChatMessage, "identity", lambda m: looked_up.append(m) or identity(m))
    history, messages, counts = History(), [], []
    for number in range(50):
        looked_up.clear()
        request = ChatRequest([*messages, ChatMessage("user", str(number))], [])
        assert len(history.parent_of(request)[1]) == 1
        history.add(request, turn_of(reply := ChatMessage("assistant", "a"), number))
        messages = [*request.messages, reply]
        counts.append(len(looked_up))
    assert counts[1] == counts[-1] > 0
