"""Judges `custom` tasks with the reward functions that the operator installed."""

from prometheus_client import Counter

from vigor_proto.errors import VigorError
from vigor_proto.tasks import CustomTask
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.settings import Settings
from vigor_verifier.workers.pool import WorkerLost, WorkerPool


class CustomJudge:
    def __init__(self, settings: Settings, restarts: Counter) -> None:
        self.plugins = _sources_by_name(settings.plugin)
        self._timeout_s = settings.plugin_timeout_s
        self.pool = WorkerPool(
            "vigor_verifier.workers.plugin_worker", self.plugins, settings.workers, restarts
        )

    async def judge(self, task: CustomTask, item: VerifyItem) -> list[Verdict]:
        """Repeated completions are passed on, since a reward need not be a function of the text."""
        count = len(item.completions)
        if task.name not in self.plugins:
            installed = ", ".join(self.plugins) or "none; see --plugin"
            detail = f"no reward function is named {task.name!r} (installed: {installed})"
            return [Verdict(status="invalid_task", detail=detail)] * count
        job = {
            "name": task.name,
            "prompt": item.prompt if task.prompt is None else task.prompt,
            "completions": item.completions,
            "data": task.data,
        }
        try:
            reply = await self.pool.call(job, self._timeout_s)
        except WorkerLost as lost:
            reply = {"error": str(lost)}
        if "error" in reply:
            cause = reply["error"].encode(errors="replace").decode()
            return [Verdict(status="error", detail=f"{task.name} failed: {cause}")] * count
        declined = Verdict(status="invalid_task", detail=f"{task.name} returned None")
        return [
            declined if reward is None else Verdict(status="ok", reward=reward)
            for reward in reply["rewards"]
        ]


def _sources_by_name(plugins: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for plugin in plugins:
        source, _, name = plugin.rpartition(":")
        if not (source and name.isidentifier()):
            raise VigorError(f"--plugin {plugin}: write module:function or file.py:function")
        if sources.setdefault(name, source) != source:
            raise VigorError(f"--plugin {plugin}: {sources[name]} has a function of that name too")
    return sources
