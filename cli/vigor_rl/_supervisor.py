"""The one child of `train` or `serve`. It starts all other processes, which end when it does.

python -m vigor_rl._supervisor train NAME, or serve LOGS
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import httpx

from vigor_cli.commands.train import launch_training
from vigor_cli.main import hand_over_error
from vigor_cli.stack import LocalStack, local_stack
from vigor_cli.stack.processes import ChildProcesses
from vigor_client import Client
from vigor_proto import PolicyUpdate, VigorError
from vigor_proto.rewards import CORRECT
from vigor_rl._loading import FAILURE_FILE, FILE_PREFIX, PRIVATE_FOLDER
from vigor_rl._process import CONFIG_FILE, READY_FILE
from vigor_trainer.config import Config, load_config
from vigor_trainer.connection import wait_for_engines
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.inputs import check_agent_files, check_files, check_model
from vigor_trainer.rewards import reading_config
from vigor_trainer.store.files import replace_text
from vigor_trainer.store.folder import RunFolder
from vigor_trainer.store.rewards import agent_fingerprints, reward_fingerprints

_ROWS_SEARCHED_FOR_ANSWERS = 1000
_READY_S = 600


def _train(private: Path, name: str) -> int:
    config = load_config(path := private / CONFIG_FILE)
    check_files(config)
    overrides = []
    if cause := _why_no_own_tasks(config):
        parts = ", ".join(part for part in config.rewards if part != CORRECT)
        print(f"only your functions ({parts}) give the reward, since no row has a gold answer")
        print(f"  {cause}")
        overrides.append('--data.task={type = "none"}')
        config = load_config(path, overrides)
    if RunFolder(config.run.dir).is_finished(config):
        _refuse_edited_functions(config)
    else:
        _try_loading_functions(private)
    return launch_training(path, overrides, name)


def _why_no_own_tasks(config: Config) -> str | None:
    """Set if a function is to give the whole reward, since no training row has a gold answer."""
    own, sources = config.rewards.get(CORRECT), config.data.train_sources
    has_function = any(part.function for part in config.rewards.values())
    if not has_function or (own and own.kinds) or any(source.config.task for source in sources):
        return None
    for source in sources:
        reader = SourceReader(source.path, reading_config(config, source.config))
        if any(problem for _, _, problem in islice(reader.problems(), _ROWS_SEARCHED_FOR_ANSWERS)):
            return None
    return reader.commonest_cause()


def _refuse_edited_functions(config: Config) -> None:
    """Returning the finished run would pass its model off as that of the new function."""
    record = RunFolder(config.run.dir).record()
    assert record
    old = record.reward_fingerprints | record.agent_fingerprints
    new = reward_fingerprints(config.reward_functions) | agent_fingerprints(config.agent)
    edited = [k for k in new if k.startswith(FILE_PREFIX) and old.get(k, new[k]) != new[k]]
    if edited:
        names = ", ".join(key.rpartition(":")[2] for key in edited)
        raise VigorError(
            f"{config.run.dir} finished at step {record.finished_step}, and since then {names} or "
            "a value that it uses has changed; choose another run.dir, or lengthen the run to go on"
        )


def _try_loading_functions(private: Path) -> None:
    """In a process of its own, so that what they import does not stay in this one's memory."""
    if not (kinds := sorted(file.stem for file in private.glob("*.pickle"))):
        return
    with closing(ChildProcesses()) as children:
        command = [sys.executable, "-m", "vigor_rl._loading", *kinds]
        child = children.start("process that loads the functions", command, {})
        # One that is slow to load is left to the services, which have their own limits.
        with suppress(subprocess.TimeoutExpired):
            if child.process.wait(_READY_S):
                raise VigorError(child.exit_message())
    if (failure := private / FAILURE_FILE).exists():
        raise VigorError(failure.read_text("utf-8"))


def _serve(private: Path, logs: str) -> int:
    config = load_config(private / CONFIG_FILE)
    if config.starts_engines:
        check_model(config.model.name)
    check_agent_files(config)
    _try_loading_functions(private)
    print(f"starting the services, which log to {logs}", file=sys.stderr)
    config.trainer.processes = 0  # No GPU is kept from the engines.
    with local_stack(config, Path(logs)) as stack:
        ready = Future[None]()
        threading.Thread(target=_make_ready, args=(config, stack, ready), daemon=True).start()
        if stack.watch_until(ready.done):
            ready.result()
            replace_text(private / READY_FILE, stack.allocator_url)
            stack.watch_until(lambda: False)
    return 0


def _make_ready(config: Config, stack: LocalStack, ready: Future[None]) -> None:
    try:
        wait_for_engines(config, [stack.allocator_url])
        if config.starts_engines and (adapter := config.model.adapter):
            with Client(stack.allocator_url) as client:
                client.set_policy(PolicyUpdate(version=0, run="serve", adapter=str(adapter)))
        for name, url in stack.urls.items():
            if not name.startswith("engine"):
                _wait_until_ready(name, url)
        ready.set_result(None)
    except Exception as error:
        ready.set_exception(error)


def _wait_until_ready(name: str, url: str) -> None:
    deadline, cause = time.monotonic() + _READY_S, "it does not answer"
    with httpx.Client(trust_env=False, verify=False) as probe:  # Plain HTTP, on the loopback.
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if (reply := probe.get(f"{url}/readyz")).is_success:
                    return
                cause = reply.text
            time.sleep(0.1)
    raise VigorError(f"the {name} is not ready after {_READY_S} s: {cause}")


def _end_with_caller(private: Path) -> None:
    """The caller holds this process's input open, but so may a process that the caller forked.

    A parent-death signal would come too soon: when the thread that called `serve` ends.
    """
    caller = os.getppid()
    while os.getppid() == caller and not select.select([0], [], [], 0.2)[0]:
        pass
    shutil.rmtree(private, ignore_errors=True)
    os._exit(1)


def _main(task: str, argument: str) -> int:
    private = Path(os.environ[PRIVATE_FOLDER])
    # The caller stops a run by this signal, and may itself have it ignored or blocked.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_with_caller, args=(private,), daemon=True).start()
    try:
        return {"train": _train, "serve": _serve}[task](private, argument)
    except VigorError as error:
        hand_over_error(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
