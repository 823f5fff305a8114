"""The checks that need the model and the services. Nothing that they do is saved."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from vigor_client import Client
from vigor_proto import CodeTask, Engine, Group, MathTask, Prompt, VigorError
from vigor_trainer.config import Config
from vigor_trainer.config.agent import PYTHON_TOOL
from vigor_trainer.connection import wait_for_engines
from vigor_trainer.data import Example, until_end_of_turn
from vigor_trainer.display import Display
from vigor_trainer.doctor.checklist import Checklist
from vigor_trainer.episodes import episode_metrics
from vigor_trainer.inputs import Inputs
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.lease import begin_run
from vigor_trainer.loop.batch_builder import BatchBuilder
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.shared_learner import lead_or_follow
from vigor_trainer.loop.start import load_learner
from vigor_trainer.model_checks import check_engines
from vigor_trainer.publish.groups import can_join
from vigor_trainer.publish.nccl import SAME_NCCL, compare_versions
from vigor_trainer.rewards import prompt_of
from vigor_trainer.store.folder import RunFolder

_PROBE_TEXT = "Größe: 1234.5 + x² =\n\n  def f(n):\treturn n  # 答案"
_PROBE_CODE = {"tests": {"style": "assert", "cases": ["assert f()"]}}
_PROBE_DEADLINE_S = 120
_SAMPLED_PROMPTS, _SAMPLED_TOKENS = 4, 32


def examine(config: Config, urls: Sequence[str], checklist: Checklist) -> None:
    """Call it on every rank."""

    def lead(ranks: Ranks) -> None:
        with Client(urls) as client:
            _Examination(config, urls, client, ranks, checklist).run()

    lead_or_follow(config, lead)


class _Examination:
    def __init__(
        self, config: Config, urls: Sequence[str], client: Client, ranks: Ranks, checks: Checklist
    ) -> None:
        self._config, self._urls, self._client, self._ranks = config, urls, client, ranks
        self._checks = checks
        self._examples: list[Example] = []
        self._has_code = False

    def run(self) -> None:
        check = self._checks.check
        has_data = check("data", self._read_data, "mend the file, or map its columns in [data]")
        has_engines = check(
            "services",
            self._find_engines,
            "read the engines' logs, and check the URLs and VIGOR_API_KEY",
        )
        if not (has_data and has_engines):
            return
        fix = "wait for that work to end, or give this config an allocator and engines of its own"
        if not check("pool", self._take_pool, fix):
            return
        fix = "check model.name; for memory, see trainer.processes, lora and offload"
        if not check("trainer", self._load_model, fix):
            return
        for warning in self._learner.warnings:
            self._checks.note("trainer", warning)
        check("disk", self._weigh_checkpoints, "free some space, or lower checkpoint.keep")
        if (receivers := self._nccl_receivers()) and not check(
            "nccl", lambda: compare_versions(self._config, receivers), SAME_NCCL
        ):
            return
        with contextlib.closing(
            Pushes(self._config, self._client, self._learner, self._tokenizer, self._run)
        ) as pushes:
            fix = (
                "every engine must serve model.name, and see the weights folder at the same path "
                "(engine.weights_dir); if they compute in 16 bits, say so in engine.dtype"
            )
            if check("push", lambda: self._push(pushes), fix):
                self._check_rollouts(pushes.mean_tolerance)

    def _check_rollouts(self, tolerance: float) -> None:
        check = self._checks.check
        check("tokenizers", self._compare_tokenizers, "start the engines on model.name")
        fix = "check that the verifier runs and knows the data's tasks; its log has the cause"
        name = "verifier"
        if self._config.agent:
            name, fix = "agent", "mend that; the logs of the agents and the verifier have more"
        if check(name, self._sample, fix):
            with self._engines_asleep():
                fix = "give the engines the flags in docs/engines.md"
                check("logprobs", lambda: self._compare_logprobs(tolerance), fix)
                # After that check's update, the optimizer's state counts towards the peak.
                fix = "lower trainer.micro_batch_tokens or sampling.max_tokens; see docs/gpu.md"
                check("memory", self._run_largest_pass, fix)
        if self._has_code:
            fix = "mend that cause; the verifier needs Linux with Landlock and seccomp allowed"
            check("sandbox", self._judge_code, fix)
        else:
            self._checks.note("sandbox", "not needed, since the data has no code tasks")

    def _read_data(self) -> str:
        with Display() as display:
            inputs = Inputs(self._config, display.progress)
            dataset, eval_sets = inputs.train_set(), inputs.eval_sets()
        self._sampling = until_end_of_turn(self._config.sampling, [dataset])
        self._tokenizer, self._examples = inputs.tokenizer, dataset.examples
        held_out = [example for data in eval_sets.values() for example in data.examples]
        self._has_code = any(example.task.type == "code" for example in self._examples + held_out)
        self._has_code |= bool(self._config.agent and PYTHON_TOOL in self._config.agent.tools)
        for warning in inputs.warnings:
            self._checks.note("data", warning)
        BatchBuilder(self._config, dataset)
        folder = RunFolder(self._config.run.dir)
        for warning in folder.require_same_data(dataset.fingerprint, inputs.may_read_differently):
            self._checks.note("data", warning)
        return f"{len(self._examples):,} prompts to train on, and {len(held_out):,} held out"

    def _find_engines(self) -> str:
        warnings: dict[str, None] = {}
        engines = wait_for_engines(self._config, self._urls, warnings.setdefault)
        for warning in warnings:
            self._checks.note("config", warning)
        check_engines(self._config, engines)
        self._context_length = max((engine.context_length or 0 for engine in engines), default=0)
        return ", ".join(f"{engine.kind or 'no answer'} at {engine.url}" for engine in engines)

    def _take_pool(self) -> str:
        """The checks from here on replace the engines' weights, and may put them to sleep."""
        policy = self._client.policy()
        if policy.run_status == "unknown":
            raise VigorError(
                f"the run {policy.run!r} set the policy within the last hour, and does not say "
                f"whether it is alive; if it has ended, send DELETE /v1/lease?run={policy.run}"
            )
        self._run = begin_run(self._client, RunFolder(self._config.run.dir))
        if any(engine.running for engine in self._client.engines()):
            raise VigorError("the engines are busy, and a test push would cancel that work")
        return "no other run is using the engines"

    def _load_model(self) -> str:
        self._learner = load_learner(self._config, self._ranks, self._urls)
        size = sum(parameter.numel() for parameter in self._learner.model.parameters())
        return f"{size / 1e6:,.1f}M parameters on {self._ranks.size} x {self._ranks.device.type}"

    def _weigh_checkpoints(self) -> str:
        parameters = list(self._learner.model.parameters())
        # Float32 weights and AdamW's two moments; one more checkpoint exists while it is written.
        checkpoint = 12 * sum(p.numel() for p in parameters if p.requires_grad)
        held = len(RunFolder(self._config.run.dir).checkpoints.steps())
        copies = self._config.trainer.max_staleness + 3
        needed = max(1, self._config.checkpoint.keep + 1 - held) * checkpoint
        needed += copies * self._learner.dtype.itemsize * sum(p.numel() for p in parameters)
        free = shutil.disk_usage(self._config.run.dir).free
        finding = f"the run needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
        if needed > free:
            raise VigorError(finding)
        return finding

    def _nccl_receivers(self) -> list[Engine]:
        config, device = self._config, self._ranks.device
        if config.engine.transport != "broadcast" or config.trainer.lora or device.type != "cuda":
            return []
        return [engine for engine in self._client.engines() if can_join(engine, device)]

    def _push(self, pushes: Pushes) -> str:
        pushes.start(0)
        pushes.wait_for(0)
        engines = self._client.engines()
        if out := [engine for engine in engines if engine.state == "out"]:
            raise VigorError("; ".join(f"{engine.url}: {engine.reason}" for engine in out))
        return f"the engines loaded the trainer's weights, to within {pushes.mean_tolerance:g}"

    def _compare_tokenizers(self) -> str:
        prompt = Prompt(id="text", text=_PROBE_TEXT, task=MathTask(answer="0"))
        theirs = self._generate([prompt], max_tokens=1)[0].prompt_token_ids
        if theirs != (ours := self._tokenizer.encode(_PROBE_TEXT)):
            raise VigorError(f"the same text is {theirs} to an engine and {ours} to the trainer")
        return "the engines and the trainer split text alike"

    def _sample(self) -> str:
        longest = sorted(self._examples, key=lambda e: -len(e.tokens))[:_SAMPLED_PROMPTS]
        prompts = [prompt_of(self._config, example) for example in longest]
        if self._config.agent:
            # Whole replies, since an agent may fail on one that is cut short.
            self._groups = self._generate(prompts, self._config.sampling.max_tokens)
            turns = episode_metrics([r for group in self._groups for r in group.rollouts])["turns"]
            return f"episodes of {len(prompts)} prompts were played, in {turns:.1f} turns each"
        self._groups = self._generate(
            prompts, min(_SAMPLED_TOKENS, self._config.sampling.max_tokens)
        )
        return f"rollouts of the {len(prompts)} longest prompts were generated and judged"

    @contextlib.contextmanager
    def _engines_asleep(self) -> Iterator[None]:
        """Gives the trainer the GPUs that it shares with colocated engines."""
        if not self._config.engine.colocate:
            yield
            return
        self._client.sleep_engines()
        try:
            yield
        finally:
            self._learner.release()
            self._client.wake_engines()

    def _compare_logprobs(self, tolerance: float) -> str:
        for group in self._groups:
            # With an advantage, so that each goes forwards and backwards through the model.
            rollouts = [rollout.model_copy(update={"advantage": 1.0}) for rollout in group.rollouts]
            group = group.model_copy(update={"rollouts": rollouts})
            self._learner.add(group, self._config.sampling.temperature)
        stats = self._learner.finish(1, 0.0)
        assert stats is not None  # Only a stop signal cuts a step short.
        gap = stats.logprob_gap or 0.0
        finding = f"the engines' and the trainer's differ by {gap:.1e} on average"
        if gap > tolerance:
            raise VigorError(finding)
        return finding

    def _run_largest_pass(self) -> str:
        longest = max(len(e.tokens) for e in self._examples) + self._config.sampling.max_tokens
        if agent := self._config.agent:
            turns = [turn for group in self._groups for r in group.rollouts for turn in r.turns]
            first = max(turn.context_tokens for turn in turns if turn.parent is None)
            later = max((t.context_tokens for t in turns if t.parent is not None), default=0)
            reply = self._config.sampling.max_tokens
            context = first + (agent.max_turns - 1) * (reply + later)
            longest = min(context, agent.max_tokens) + reply
        tokens, peak_gb = self._learner.try_largest_pass(
            min(longest, self._context_length or longest)
        )
        return f"the largest pass, of {tokens:,} tokens, peaked at {peak_gb:,.1f} GB"

    def _judge_code(self) -> str:
        task = CodeTask.model_validate(_PROBE_CODE)
        self._generate([Prompt(id="code", text=_PROBE_TEXT, task=task)], 1)
        return "enforced: the verifier refuses code where it is not"

    def _generate(self, prompts: list[Prompt], max_tokens: int) -> list[Group]:
        limits = self._config.episode_limits
        batch: dict[str, Any] = {
            "prompts": prompts,
            "strategy": {"name": "uniform", "rollouts": 2},
            "sampling": self._sampling.model_copy(update={"max_tokens": max_tokens}),
            "episode": limits,
            "deadline_s": _PROBE_DEADLINE_S + (limits.timeout_s if prompts[0].agent else 0),
        }
        groups = self._client.run(batch).groups
        if failed := [group for group in groups if group.outcome == "error"]:
            raise VigorError(f"{failed[0].prompt_id}: {failed[0].error}")
        return groups
