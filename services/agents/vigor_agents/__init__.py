"""The agents service: runs a user's agent, and records the exact tokens of its calls to the model.

`claims` takes episodes from the allocator. `workers/` runs the agent in other processes, and
`loops/` has the agents that we supply. The agent calls `gateway/`, which speaks OpenAI's and
Anthropic's protocols. `chat/` turns its messages into tokens and back, and `play` ties one
episode's calls together.
"""

from vigor_agents.episode import Episode, EpisodeOver

__all__ = ["Episode", "EpisodeOver"]
