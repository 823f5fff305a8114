"""`POST /v1/python`: runs the model's program in a verifier's sandbox."""

import msgspec

from vigor_agents.errors import Refusal
from vigor_agents.play import Play
from vigor_agents.upstream import Rejected, Upstream

_RUN_S = 10
_QUEUE_S = 60
_MEMORY_MB = 1024


class PythonRequest(msgspec.Struct):
    code: str


async def run_python(play: Play, verifiers: Upstream, code: str) -> bytes:
    if not verifiers.is_configured:
        raise play.fail("the agent asked to run Python, and the service has no --verifier")
    if play.must_stop.is_set():
        raise Refusal("the episode is over", "episode_over")
    request = {
        "language": "python",
        "code": code,
        "compile_timeout": _QUEUE_S,
        "run_timeout": _RUN_S,
        "memory_limit_MB": _MEMORY_MB,
    }
    try:
        with play.clock.paused():
            body = msgspec.json.encode(request)
            reply = await verifiers.post("/run_code", body, silence_s=2 * (_QUEUE_S + _RUN_S))
            # Or a reply with hundreds of endless programs could hold its batch up for hours.
            play.clock.spend(run["execution_time"] if (run := reply["run_result"]) else 0)
    except Rejected as rejection:
        raise play.fail(f"the verifier refused to run Python: {rejection}") from None
    if run is None:
        raise play.fail(f"the verifier cannot run Python: {reply['message']}")
    ending = f"stopped after {_RUN_S} s" if run["status"] == "TimeLimitExceeded" else ""
    parts = (run["stdout"], run["stderr"], ending or reply["message"])
    return msgspec.json.encode({"output": "\n".join(part.rstrip() for part in parts if part)})
