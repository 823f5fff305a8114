"""What an agent is given. This module is imported beside the user's code, so it stays light."""

import json
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import PydanticSerializationError, to_json

from vigor_agents.connections import READ_TIMEOUT_S, connection_to
from vigor_proto.limits import READ_TIMEOUT_HEADER

_OVER = ("max_turns", "max_tokens", "timeout", "episode_over")


class EpisodeOver(Exception):
    """The episode has reached a limit, or is no longer needed. An agent need not catch this."""


@dataclass(frozen=True)
class Episode:
    base_url: str
    """An OpenAI-compatible endpoint. It ends in `/v1`."""
    api_key: str = field(repr=False)
    """Names this episode, and is good for nothing else."""
    model: str
    messages: list[dict[str, Any]]
    """The prompt."""
    data: Any
    """The dataset's row."""
    seed: int
    """For the environment. All episodes of one group get the same."""
    needs_reward: bool = False
    """The row has no task that could grade a text, so the agent must return a reward."""

    def chat(self, messages: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
        """The model's next message, for an agent that needs no client library. It blocks."""
        reply = self._post("/chat/completions", {"messages": messages, **options})
        message: dict[str, Any] = reply["choices"][0]["message"]
        return message

    def python(self, code: str) -> str:
        """Runs a program in the verifier's sandbox, and returns what it printed. It blocks."""
        return str(self._post("/python", {"code": code})["output"])

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        url = urlsplit(self.base_url)
        headers = {
            "authorization": f"Bearer {self.api_key}",
            "content-type": "application/json",
            READ_TIMEOUT_HEADER: str(READ_TIMEOUT_S),
        }
        try:
            with connection_to(url) as connection:
                connection.request("POST", url.path + path, _encoded(body), headers)
                response = connection.getresponse()
                content = response.read()
                if response.status != 200:
                    connection.close()  # The server may have dropped it without saying so.
        except (OSError, HTTPException) as error:
            raise ConnectionError(f"the agents service did not answer: {error!r}") from None
        if response.status >= 500:
            raise ConnectionError(f"the agents service answered {response.status}")
        reply = json.loads(content)
        if error_body := reply.get("error"):
            kind = EpisodeOver if error_body["code"] in _OVER else ValueError
            raise kind(error_body["message"])
        if response.status != 200:
            raise (EpisodeOver if response.status == 413 else ValueError)(reply["detail"])
        return reply


def _encoded(body: dict[str, Any]) -> bytes:
    try:
        return to_json(body)
    except PydanticSerializationError:  # This is slower, but can write half a surrogate pair.
        return json.dumps(body).encode()
