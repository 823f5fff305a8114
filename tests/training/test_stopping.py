"""Real signals, at each point of a step: no finished step is lost, and a resume changes nothing."""

import contextlib
import os
import signal
import sys
import threading
import time
from subprocess import PIPE

import psutil
import pytest

from tests.support.commands import running, vigor, wait_for_step, wait_until_gone
from tests.support.processes import VIGOR, free_port
from tests.support.training import largest_difference, prompt_ids, steps
from tests.support.written_runs import shown_run
from vigor_client import AllocatorError, Client
from vigor_proto import VigorError
from vigor_trainer.evaluation import Evaluator
from vigor_trainer.inputs import Inputs
from vigor_trainer.learner.optimizer import Optimizer
from vigor_trainer.loop import start
from vigor_trainer.loop.batches import SubmittedBatches
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.shared_learner import SharedLearner
from vigor_trainer.loop.stopping import StopRequest

RARELY = "--checkpoint.every=100000"
ENDLESS = "--run.steps=100000"
NO_EVAL = "--data.eval=null"


def before_call(patch, owner, method, number, action):
    original, calls = getattr(owner, method), iter(range(1, sys.maxsize))

    def wrapped(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    patch.setattr(owner, method, wrapped)


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def stalling(engine):
    """Gives an action after which the engine never answers, and SIGTERM comes during the wait."""
    timer = threading.Timer(0.5, sigterm)

    def stall():
        engine.signal(signal.SIGSTOP)
        timer.start()

    try:
        yield stall
    finally:
        timer.cancel()
        engine.signal(signal.SIGCONT)


def assert_equal_runs(one, other):
    def figures(run):
        varying = ("time", "step_s", "discarded_rollouts", "peak_memory_gb")
        varying += ("tokens_per_s", "engines_busy_s", "settings")
        return [{k: v for k, v in line.items() if k not in varying} for line in run.metrics.read()]

    assert largest_difference(one, other) == 0
    assert figures(one) == figures(other)
    assert one.history.path.read_bytes() == other.history.path.read_bytes()
    assert one.samples.path.read_bytes() == other.samples.path.read_bytes()
    assert one.failures.read() == other.failures.read()


def assert_stopped_at_its_last_step(run, output):
    last = steps(run)[-1]["step"]
    assert run.checkpoints.steps() == [last]
    assert f"step {last} is saved in {run.checkpoints.folder(last)}; run the same command" in output
    return last


@pytest.mark.parametrize(
    ("call", "setting", "saved"),
    [
        ((SubmittedBatches, "submit", 3), "selector.name=thompson", 2),
        ((SubmittedBatches, "submit", 3), "engine.colocate=true", 2),
        ((Pushes, "start", 3), "trainer.lora.rank=2", 2),
        ((Evaluator, "generate", 2), "eval.every=2", 2),
        ((Evaluator, "generate", 2), "eval.every_rollouts=40", 2),
        ((Evaluator, "generate", 2), "run.steps=3", 3),
    ],
    ids=["generation", "colocated", "push", "evaluation", "by rollouts", "last evaluation"],
)
def test_a_signal_breaks_into_a_wait_that_would_never_end(
    experiment, services, capsys, call, setting, saved
):
    overrides = [RARELY, "--run.steps=3", f"--{setting}"]
    with pytest.MonkeyPatch.context() as patch, stalling(services["engine"]) as stall:
        before_call(patch, *call, stall)
        run = experiment.train("run", *overrides)
    assert experiment.status == 143
    assert assert_stopped_at_its_last_step(run, capsys.readouterr().out) == saved
    assert not run.model.exists()
    assert_equal_runs(experiment.train("run", *overrides), experiment.train("calm", *overrides))


@pytest.mark.parametrize(
    ("call", "setting", "saved"),
    [
        ((SharedLearner, "add", 11), "trainer.micro_batch_tokens=8", 2),
        ((Optimizer, "update", 4), "batch.mini_batch_prompts=2", 2),
        ((Optimizer, "update", 3), "batch.mini_batch_prompts=2", 2),
        ((SharedLearner, "finish", 3), "engine.colocate=true", 2),
        ((SharedLearner, "save", 1), "checkpoint.every=2", 2),
    ],
    ids=["half a gradient", "second update", "first update", "before the passes", "checkpoint"],
)
def test_a_signal_inside_the_learner_saves_a_whole_step(experiment, capsys, call, setting, saved):
    overrides = [NO_EVAL, RARELY, "--run.steps=3", f"--{setting}"]
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, *call, sigterm)
        run = experiment.train("run", *overrides)
    assert assert_stopped_at_its_last_step(run, capsys.readouterr().out) == saved
    assert_equal_runs(experiment.train("run", *overrides), experiment.train("calm", *overrides))


def test_a_signal_with_batches_in_flight_skips_no_prompt(experiment, capsys):
    overrides = [
        NO_EVAL,
        RARELY,
        "--trainer.max_staleness=2",
        "--run.steps=6",
        "--optimizer.lr=1e-4",
    ]
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, SubmittedBatches, "groups", 3, sigterm)
        run = experiment.train("run", *overrides)
    assert assert_stopped_at_its_last_step(run, capsys.readouterr().out) == 2
    resumed, calm = experiment.train("run", *overrides), experiment.train("calm", *overrides)
    assert prompt_ids(resumed) == prompt_ids(calm)


def test_a_signal_during_the_start_says_that_nothing_was_saved(experiment, monkeypatch, capsys):
    before_call(monkeypatch, Inputs, "train_set", 1, lambda: (sigterm(), time.sleep(600)))
    assert experiment.train("run").checkpoints.steps() == []
    assert experiment.status == 143
    assert "no step is saved yet" in capsys.readouterr().out


def test_a_run_that_loses_its_allocator_keeps_its_finished_steps(experiment, services, capsys):
    allocator = services["allocator"]
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(start, "patient_client", lambda _, urls, __: Client(urls, patience_s=0.5))
        before_call(
            patch, Pushes, "start", 4, lambda: (allocator.kill(), stack.callback(allocator.start))
        )
        with pytest.raises(AllocatorError, match="cannot reach"):
            experiment.train("run", RARELY)
    assert assert_stopped_at_its_last_step(experiment.folder("run"), capsys.readouterr().out) == 3
    shown = shown_run(experiment.folder("run"))
    assert (shown["state"], shown["step"]) == ("stopped", 3) and "cannot reach" in shown["error"]
    assert_equal_runs(experiment.train("run", RARELY), experiment.train("calm", RARELY))


def test_an_error_between_two_updates_saves_nothing(experiment, monkeypatch):
    def fail():
        raise VigorError("no memory")

    before_call(monkeypatch, Optimizer, "update", 4, fail)
    with pytest.raises(VigorError, match="no memory"):
        experiment.train("run", NO_EVAL, RARELY, "--batch.mini_batch_prompts=2")
    assert experiment.folder("run").checkpoints.steps() == []


def test_checkpoints_also_follow_the_clock(experiment):
    run = experiment.train(
        "run", NO_EVAL, RARELY, "--checkpoint.every_s=1e-6", "--checkpoint.keep=9"
    )
    assert run.checkpoints.steps() == [1, 2, 3, 4]


def test_a_forked_workers_signal_is_its_own():
    with StopRequest().listening() as stop:
        if (child := os.fork()) == 0:
            sigterm()
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert not stop.is_set


def test_sigterm_to_every_process_of_a_job_on_two_ranks(experiment):
    run, two = experiment.folder("run"), [NO_EVAL, RARELY, "--trainer.processes=2"]
    command = [*VIGOR, "train", experiment.config, f"--run.dir={run.path}", *two, ENDLESS]
    with running(command, stdout=PIPE) as process:
        family = wait_for_step(process, run, 2)
        for member in (*reversed(family), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        output, errors = process.communicate(timeout=200)
    wait_until_gone(family)
    assert (process.returncode, errors) == (143, "")
    length = f"--run.steps={assert_stopped_at_its_last_step(run, output) + 1}"
    for name in ("run", "calm"):
        result = vigor("train", experiment.config, *experiment.arguments(name, *two, length))
        assert result.returncode == 0, result.stderr
    assert_equal_runs(run, experiment.folder("calm"))


def test_a_signal_to_one_torchrun_node_saves_and_ends_them_all(experiment):
    run = experiment.folder("run")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "vigor_cli"]
    train = ["train", experiment.config, *experiment.arguments("run", NO_EVAL, RARELY, ENDLESS)]
    commands = [[*torchrun[:3], f"--node-rank={n}", *torchrun[3:], *train] for n in (0, 1)]
    with running(commands[0], stdout=PIPE) as first, running(commands[1]) as second:
        wait_for_step(first, run, 2)
        second.terminate()
        output, _ = first.communicate(timeout=200)
        # A node that ended with 0 would not be started again.
        assert first.returncode and second.wait(timeout=200)
    assert_stopped_at_its_last_step(run, output)


def test_ctrl_c_saves_though_it_also_ended_the_reader_of_the_output(experiment):
    run = experiment.folder("run")
    command = [*VIGOR, "train", experiment.config, *experiment.arguments("run", RARELY, ENDLESS)]
    with running(command, stdout=PIPE, process_group=0) as process:
        family = wait_for_step(process, run, 2)
        process.stdout.close()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(timeout=200) == 130
        (warning,) = process.stderr.read().splitlines()
        assert "verifier.plugins cannot apply" in warning
    wait_until_gone(family)
    assert run.checkpoints.steps() == [steps(run)[-1]["step"]]


def test_a_second_ctrl_c_stops_at_once(experiment):
    run = experiment.folder("run")
    command = [*VIGOR, "train", experiment.config, *experiment.arguments("run", RARELY, ENDLESS)]
    with running(command) as process:
        family = wait_for_step(process, run, 1)
        (rank,) = [member for member in family if "train" in member.cmdline()]
        rank.suspend()  # As if its checkpoint took for ever.
        process.send_signal(signal.SIGINT)
        time.sleep(1)
        assert process.poll() is None
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(1)
        assert process.returncode == 130
        assert "stopped at once" in process.stderr.read()
    wait_until_gone(family)
    assert run.checkpoints.steps() == []
