"""The whole loop in this process, against a real allocator, engine and verifier."""

import base64
import contextlib
import json
import resource
import shutil
from statistics import fmean

import httpx
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.processes import free_port
from tests.support.shared_data import public_file
from tests.support.training import Experiment, largest_difference, prompt_ids, steps
from tests.support.written_runs import shown_run
from vigor_client import BatchRestarted, Client
from vigor_proto import VigorError
from vigor_trainer import connection
from vigor_trainer.display import Display
from vigor_trainer.loop.batches import SubmittedBatches
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.loop.shared_learner import SharedLearner

NO_EVAL = "--data.eval=null"


def after_each_step(monkeypatch, action):
    record = Recorder.record

    def recording(self, line, *rest):
        record(self, line, *rest)
        action(line["step"])

    monkeypatch.setattr(Recorder, "record", recording)


def interrupt(experiment, name, overrides, at):
    """Ends the run as a kill would, with nothing more saved."""

    def die(step):
        if step == at:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_each_step(patch, die)
        experiment.train(name, *overrides)


def test_a_run_learns_and_leaves_a_whole_run_folder(experiment, capsys):
    quick = ["--batch.prompts=16", "--sampling.max_tokens=1", "--optimizer.lr=0.02"]
    run = experiment.train("run", *quick, "--run.steps=12", "--eval.samples=4", "--eval.every=5")
    lines = run.metrics.read()
    assert [line["step"] for line in lines] == list(range(13))
    assert [line["step"] for line in lines if "eval_reward" in line] == [0, 5, 10, 12]
    assert lines[-1]["eval_reward"] > lines[0]["eval_reward"] + 0.15
    assert lines[0]["eval"]["eval"]["mean@4"] < lines[0]["eval"]["eval"]["pass@4"]
    for line, history in zip(lines[1:], run.history.read(), strict=True):
        groups = [prompt["rewards"] for prompt in history["prompts"]]
        assert (line["rollouts"], line["group_sizes"]) == (96, {"2": 8, "6": 4, "14": 4})
        assert line["reward"] == fmean(fmean(rewards[:2]) for rewards in groups)
        assert line["sources"] == {"train": {"prompts": 16, "reward": line["reward"]}}
        assert line["wasted_rollouts"] == sum(len(g) for g in groups if len(set(g)) == 1)
        assert line["logprob_gap_max"] < 1e-3
        assert line["step_s"] >= line["time"]["push"] + line["time"]["train"] > 0
    assert run.checkpoints.steps() == [10, 12]
    sampled = [(each["step"], each["prompt_id"], each["reward"]) for each in run.samples.read()]
    assert sampled == [
        (history["step"], prompt["id"], reward)
        for history in run.history.read()
        for prompt in history["prompts"][:4]
        for reward in prompt["rewards"]
    ]
    shown = shown_run(run)
    assert (shown["state"], shown["step"], len(shown["groups"]["listed"])) == ("done", 12, 4 * 12)
    assert len(base64.b64decode(shown["held_out"]["values"]["eval_reward"])) == 4 * 4
    assert AutoTokenizer.from_pretrained(run.model).chat_template
    assert AutoModelForCausalLM.from_pretrained(run.model).num_parameters()
    assert "step 11/12  reward" in (out := capsys.readouterr().out)
    assert "  length 1  cut off " in out and " left\n" in out and "\x1b" not in out


METHODS = [
    "strategy.name=uniform selector.name=thompson advantage.name=rloo loss.name=gspo",
    "strategy.name=dapo strategy.rollouts=2 selector.name=greso loss.name=cispo",
    "strategy.name=reinforce_ada strategy.rounds=2",
    "strategy.name=ar3po reuse.name=ar3po batch.success_threshold=1 sampling.temperature=0.7",
    "strategy.name=xrpo selector.name=dps advantage.name=dr_grpo",
    "strategy.name=pilot_commit",
    "strategy.name=vip selector.name=prompt_replay advantage.name=mc_grpo",
    "strategy.name=knapsack loss.kl=0.01",
    "strategy.score=difficulty temperature.name=erpo advantage.name=rl_zvp",
    "strategy.score=random filter.keep=4 batch.mini_batch_prompts=2 optimizer.schedule=cosine",
    "strategy.audit=2 trainer.lora.rank=2",
]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_as_if_it_had_never_stopped(experiment, method):
    # So few rows that prompts come round again, and what is remembered of them matters.
    rows = experiment.config.with_name("train.jsonl")
    rows.write_text("\n".join(rows.read_text().split("\n")[:7]))
    overrides = [NO_EVAL, *(f"--{setting}" for setting in method.split())]
    straight = experiment.train("straight", *overrides)
    interrupt(experiment, "resumed", overrides, at=3)
    resumed = experiment.train("resumed", *overrides)
    assert resumed.history.read() == straight.history.read()
    assert resumed.checkpoints.state(4) == straight.checkpoints.state(4)
    assert largest_difference(resumed, straight) == 0
    assert any(line["grad_norm"] for line in steps(resumed))
    assert max(line["logprob_gap_max"] or 0 for line in steps(resumed)) < 1e-3
    if "audit" in method:
        assert {(line["audit_prompts"], line["rollouts"]) for line in steps(resumed)} == {(2, 24)}


@pytest.mark.parametrize("lag", [1, 2])
def test_a_resume_with_batches_in_flight_trains_on_each_prompt_once(experiment, lag):
    overrides = [f"--trainer.max_staleness={lag}", "--run.steps=6", "--optimizer.lr=1e-4"]
    interrupt(experiment, "run", overrides, at=3)
    assert len(experiment.folder("run").checkpoints.state(2)["feed"]["drawn"]) == lag
    run = experiment.train("run", *overrides)
    trained = [prompt for step in prompt_ids(run) for prompt in step]
    assert len(trained) == len(set(trained)) == 24
    assert 0 < max(line["staleness"] for line in steps(run)) <= lag
    assert run.record().config["loss"]["correction"] == "truncated"


def test_epochs_and_rollouts_set_the_length_and_a_finished_run_can_be_extended(experiment):
    run = experiment.train("run", NO_EVAL, "--run.epochs=0.25")
    assert len(steps(run)) == 2
    before = run.metrics.path.read_bytes()
    experiment.train("run", NO_EVAL, "--run.epochs=0.25")
    assert run.metrics.path.read_bytes() == before
    experiment.train("run", NO_EVAL, "--run.rollouts=73")
    assert [line["step"] for line in steps(run)] == [1, 2, 3, 4]
    assert largest_difference(run, experiment.train("straight", NO_EVAL)) == 0


def test_engines_that_share_the_gpu_sleep_through_each_update(experiment, services, monkeypatch):
    asleep, finish = [], SharedLearner.finish

    def finishing(*arguments):
        asleep.append(httpx.get(services["engine"].url + "/is_sleeping").json()["is_sleeping"])
        return finish(*arguments)

    monkeypatch.setattr(SharedLearner, "finish", finishing)
    shared = experiment.train("shared", "--engine.colocate=true", "--run.steps=2")
    apart = experiment.train("apart", "--run.steps=2")
    assert asleep == [True, True, False, False]
    assert largest_difference(shared, apart) == 0


def test_a_wild_logprob_gap_stops_the_run_with_its_cause(experiment):
    limits = ["--trainer.max_staleness=1", "--optimizer.lr=0.1", "--trainer.max_logprob_gap=0.05"]
    with pytest.raises(VigorError, match="max_logprob_gap"):
        experiment.train("run", NO_EVAL, *limits, "--checkpoint.every=1")
    assert experiment.folder("run").checkpoints.steps() == [1]


def test_rows_left_out_are_named_before_too_few_rows_stop_the_run(config_file, capsys):
    config_file.with_name("train.jsonl").write_text('{"prompt": "1 + 1?", "answer": "2"}\n' * 4)
    with pytest.raises(VigorError, match="the data has only 1"):
        Experiment(config_file, f"http://127.0.0.1:{free_port()}").train("run")
    assert "rows 2, 3, 4: left out, repeats" in capsys.readouterr().err


def test_prompts_that_cannot_be_served_stop_the_run_with_their_cause(experiment):
    with pytest.raises(VigorError, match=r"4 of 4 prompts failed.*no_such_reward"):
        experiment.train("run", NO_EVAL, "--data.task.name=no_such_reward")


def test_a_full_disk_leaves_the_last_checkpoint_whole(experiment, monkeypatch):
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), SharedLearner.save

    def save_with_no_room(self, folder, previous):
        if "4" in folder.name:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            save(self, folder, previous)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(VigorError, match="checkpoint"):
        patch.setattr(SharedLearner, "save", save_with_no_room)
        experiment.train("run", NO_EVAL, "--checkpoint.keep=1")
    run = experiment.folder("run")
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000002"]
    experiment.train("run", NO_EVAL, "--checkpoint.keep=1")
    assert largest_difference(run, experiment.train("straight", NO_EVAL)) == 0


def test_a_run_outlives_an_allocator_that_loses_its_memory(experiment, services, monkeypatch):
    # Passes so small that part of the lost batch's gradient has been accumulated.
    overrides = [NO_EVAL, "--trainer.micro_batch_tokens=8", "--run.steps=3"]
    straight = experiment.train("straight", *overrides)
    groups, lost = SubmittedBatches.groups, []

    def lose_step_2(self, step):
        yield from groups(self, step)
        if step == 2 and not lost:
            lost.append(step)
            services["allocator"].kill()
            services["allocator"].start()
            raise BatchRestarted("step2")

    monkeypatch.setattr(SubmittedBatches, "groups", lose_step_2)
    assert largest_difference(experiment.train("run", *overrides), straight) == 0
    assert lost


def test_metrics_reach_tensorboard_and_prometheus_once_each(experiment, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    port, pages = free_port(), []
    overrides = [NO_EVAL, "--logging.tensorboard=true", f"--logging.metrics_port={port}"]
    interrupt(experiment, "run", overrides, at=3)
    after_each_step(monkeypatch, lambda _: pages.append(httpx.get(f"http://127.0.0.1:{port}").text))
    run = experiment.train("run", *overrides)
    assert "vigor_trainer_step 4.0\n" in pages[-1]
    assert f"vigor_trainer_reward {steps(run)[-1]['reward']}\n" in pages[-1]
    assert "vigor_trainer_rollouts_total 48.0\n" in pages[-1]
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [
        (line["step"], line["reward"]) for line in steps(run)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "math/gsm8k_train.jsonl",
        "verl/dsr_sub.parquet",
        "verl/math500.parquet",
        "code/mbpp.jsonl",
    ],
)
def test_public_datasets_train_as_they_are(experiment, name):
    overrides = [f"--data.train={public_file(name)}", "--data.task=null", "--run.steps=2"]
    run = experiment.train("run", NO_EVAL, "--data.max_prompt_tokens=400", *overrides)
    assert [(line["rollouts"], line["error_groups"]) for line in steps(run)] == [(24, 0)] * 2
    assert run.samples.read()[0]["prompt"].endswith("<s>assistant\n")


def test_evaluation_scores_each_named_set(experiment):
    sets = json.dumps({"seen": "train.jsonl", "un/seen": "eval.jsonl"}).replace(":", " =")
    overrides = [f"--data.eval={sets}", "--run.steps=1", "--eval.samples=2", "--eval.max_prompts=8"]
    line = experiment.train("run", *overrides).metrics.read()[0]
    assert list(line["eval"]) == ["seen", "un/seen"]
    assert line["eval_reward"] == fmean(scores["mean@2"] for scores in line["eval"].values())
    assert all((scores["pass@2"] * 8).is_integer() for scores in line["eval"].values())


def test_metrics_reach_weights_and_biases(experiment, monkeypatch):
    for name in ("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(experiment.config.parent / "wandb"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = experiment.train("run", "--logging.wandb_project=sums", "--run.steps=1")
    (stored,) = run.path.glob(f"wandb/offline-run-*/run-{run.record().id}.wandb")
    assert b"eval/eval/mean@1" in stored.read_bytes()
    assert b"time/push" in stored.read_bytes()
    assert list(stored.parent.glob("files/media/table/samples_1_*"))


def test_a_new_run_takes_over_engines_left_asleep_on_weights_that_are_gone(experiment):
    old = experiment.train("old", NO_EVAL, "--run.steps=1")
    with Client(experiment.url) as client:
        client.sleep_engines()
    shutil.rmtree(old.path)
    run = experiment.train("new", "--run.steps=1", "--engine.colocate=true")
    assert steps(run)[0]["logprob_gap_max"] < 1e-3


def test_a_verifier_that_is_away_is_named_and_waited_for(experiment, services, monkeypatch):
    warnings = []

    def bring_it_back(_, *texts):
        if any("no rollout is finishing" in text and "verifier" in text for text in texts):
            warnings.extend(texts)
            services["verifier"].start()

    monkeypatch.setattr(connection, "_WATCH_EVERY_S", 0.5)
    monkeypatch.setattr(Display, "warn", lambda *a: warnings or bring_it_back(*a))
    services["verifier"].kill()
    assert len(steps(experiment.train("run", NO_EVAL, "--run.steps=1"))) == 1
    assert "verifier" in warnings[0]


@pytest.mark.parametrize(
    ("overrides", "passes"), [([], False), (["--engine.canary_tolerance=0.5"], True)]
)
def test_in_16_bits_the_canary_notices_logprobs_that_are_all_a_little_off(
    experiment, monkeypatch, overrides, passes
):
    true = SharedLearner.logprobs
    monkeypatch.setattr(SharedLearner, "logprobs", lambda *a: [p - 0.4 for p in true(*a)])
    with contextlib.nullcontext() if passes else pytest.raises(VigorError, match="canary"):
        run = experiment.train(
            "run", NO_EVAL, "--run.steps=1", "--engine.dtype=bfloat16", *overrides
        )
        assert run.model.is_dir()
