"""A real OpenEnv server with one session. Its arguments are a port, and `text` or `json`."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Say(Action):
    message: str


class Hint(Observation):
    hint: str


class Game(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, secret=None):
        self._secret = secret
        return Hint(hint=f"Guess. Seed {seed}.", metadata={"secret": secret})

    def step(self, action, timeout_s=None):
        guess = action.number if isinstance(action, Guess) else int(action.message)
        is_right = guess == self._secret
        return Hint(hint="No.", reward=float(is_right), done=is_right)


if __name__ == "__main__":
    app = create_fastapi_app(Game, Say if sys.argv[2] == "text" else Guess, Hint)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
