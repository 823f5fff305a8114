"""`vigor doctor`'s check that a dataset's own solutions score 1.

If they do not, the layout is misread or the tests cannot run, and no rollout would score either.
"""

import asyncio
import os
import random

import httpx
from prometheus_client import CollectorRegistry

from vigor_proto import Verdict, VerifyItem, VigorError
from vigor_proto.golds import states_answer
from vigor_proto.verify import VerifyReply, VerifyRequest
from vigor_trainer.config import Config
from vigor_trainer.data import DataConfig
from vigor_trainer.data.config import NO_TASK
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.rewards import reading_config

SAMPLED_ROWS = 16
# Public sets hold some wrong solutions, and some in Python 2.
_SOLUTIONS_TRIED = 3
_SHARE_THAT_MAY_FAIL = 0.25
_TIMEOUT_S = 600


class _NoVerifier(Exception):
    """No verifier could judge the solutions. That is not a fault of the data."""


def check_references(config: Config) -> str:
    try:
        return _check_samples(config)
    except _NoVerifier as cause:
        return f"not checked, since {cause}"


def _check_samples(config: Config) -> str:
    findings, is_misread = [], False
    sources = [*config.data.train_sources, *config.data.eval_sets.values()]
    for name, settings in {source.path: source.config for source in sources}.items():
        if config.agent or settings.task == NO_TASK:
            settings = reading_config(config, settings)
        if not (sample := _sample(name, settings)):
            continue
        results = _verify(config, list(sample.values()))
        if errors := [v.detail for verdicts in results for v in verdicts if v.status == "error"]:
            raise _NoVerifier(f"the verifier could not judge them: {errors[0]}")
        failed = [
            (row, verdicts[0])
            for row, verdicts in zip(sample, results, strict=True)
            if not any(verdict.reward == 1 for verdict in verdicts)
        ]
        is_misread |= len(failed) > _SHARE_THAT_MAY_FAIL * len(sample)
        finding = f"{name}: {len(sample) - len(failed)} of {len(sample)} sampled solutions score 1"
        if failed:
            row, verdict = min(failed, key=lambda failure: failure[0])
            finding += f"; not that of row {row} ({(verdict.detail or verdict.status)[:200]})"
        findings.append(finding)
    if is_misread:
        raise VigorError("; ".join(findings))
    return "; ".join(findings) or "not checked, since no row has a reference solution"


def _sample(name: str, config: DataConfig) -> dict[int, VerifyItem]:
    """A reservoir sample of the rows that have a reference solution, by row number."""
    chance, seen = random.Random(0), 0
    sample: list[tuple[int, VerifyItem]] = []
    for _, row, problem in SourceReader(name, config).problems():
        if problem and (item := _reference_item(problem)):
            seen += 1
            if len(sample) < SAMPLED_ROWS:
                sample.append((row, item))
            elif (place := chance.randrange(seen)) < SAMPLED_ROWS:
                sample[place] = row, item
    return dict(sample)


def _reference_item(problem: DatasetProblem) -> VerifyItem | None:
    task, solutions = problem.task, problem.solutions()
    if task.type == "code":
        solutions = [s if "```" in s else f"```{task.language}\n{s}\n```" for s in solutions]
    elif task.type == "math":
        # A solution is written for people: it need not use the marker that is asked of the model.
        task = task.model_copy(update={"format": "any"})
        solutions = list(filter(states_answer, solutions))
    elif task.type == "gym":
        solutions = [f"<answer>{gold}</answer>"] if (gold := task.entry.get("answer")) else []
    else:
        return None
    return VerifyItem(task=task, completions=solutions[:_SOLUTIONS_TRIED]) if solutions else None


def _verify(config: Config, items: list[VerifyItem]) -> list[list[Verdict]]:
    """Uses the run's own verifier if it has a URL, since its packages and limits may differ."""
    urls = [url for url in config.verifier.url if url.startswith(("http://", "https://"))]
    if not urls:
        return asyncio.run(_verify_here(config, items))
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VIGOR_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    results = []
    try:
        with httpx.Client(base_url=urls[0], headers=headers, timeout=_TIMEOUT_S) as verifier:
            for item in items:  # One at a time, since one row's tests may fill a request.
                body = VerifyRequest(items=[item]).model_dump_json()
                reply = verifier.post("/v1/verify", content=body).raise_for_status()
                results += VerifyReply.model_validate_json(reply.content).results
    except httpx.HTTPError as error:
        raise _NoVerifier(f"the verifier did not answer: {error}") from None
    return results


async def _verify_here(config: Config, items: list[VerifyItem]) -> list[list[Verdict]]:
    try:
        from vigor_cli.commands.serve import parse_settings
        from vigor_verifier.verifier import Verifier
    except ImportError:
        raise _NoVerifier("it needs verifier.url, or vigor-rl[verifier] installed") from None
    workers = [f"--workers={config.verifier.workers}"] if config.verifier.workers else []
    settings = parse_settings("verifier", [*workers, *config.verifier.args])
    verifier = Verifier(settings, CollectorRegistry())
    async with verifier.running():
        return await verifier.verify(items)
