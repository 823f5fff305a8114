"""An agent that even a random model sometimes pleases."""


def user(text):
    return {"role": "user", "content": text}


def solve(episode):
    """Five turns: a first, two that continue it, one more on one of those, and a fresh start."""
    if episode.data.get("raises"):
        return {}["missing"]
    if "pays" in episode.data:
        return episode.data["pays"] * episode.chat([user("Go.")])["content"][:1].isascii()
    opening = episode.messages or [user(f"Game {episode.seed % 10}")]
    first = [*opening, episode.chat(opening)]
    left = [*first, user("Left.")]
    left.append(episode.chat(left))
    episode.chat([*first, user("Right.")])
    episode.chat([*left, user("On.")])
    last = episode.chat([user("In short?")])["content"]
    return {"correct": float(last[:1].isascii()), "style": 0.25}
