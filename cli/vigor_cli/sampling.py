"""`vigor sample`: checks and records what is asked, starts the services, and reports."""

import argparse
import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from vigor_cli.launching import launch, launched_urls
from vigor_cli.stack.gpus import visible_gpus
from vigor_cli.weights import chosen_weights
from vigor_proto import VigorError
from vigor_trainer import inputs
from vigor_trainer.config import Config, load_config
from vigor_trainer.display import Display
from vigor_trainer.sample_command.basis import SampleBasis, file_stamps, survey_data
from vigor_trainer.sample_command.fine_tuning import export_pairs, require_own_export
from vigor_trainer.sample_command.goal import SampleGoal
from vigor_trainer.sample_command.sampler import sample
from vigor_trainer.sample_command.store import (
    SampleStore,
    claimed,
    progress_folder,
    require_own_file,
)
from vigor_trainer.sample_command.summary import summary_lines, summary_warnings
from vigor_trainer.store.folder import RunFolder

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".gz", ".zip", ".xlsx", ".arrow"}


def launch_sampling(args: argparse.Namespace) -> int:
    goal = SampleGoal.of_flags(args.rollouts, args.until_correct, args.keep, args.confidence)
    config, output = load_config(args.config, args.overrides), args.output.expanduser()
    sft = args.sft and args.sft.expanduser()
    _check_outputs(config, output, sft)
    _check_inputs(config)
    _check_engines_are_free(config)
    stamps = file_stamps(config)
    with Display() as display:
        data = survey_data(config, display.progress)
    folder = progress_folder(output)
    with claimed(output), _overrides_for_weights(config, args, folder / "weights") as for_weights:
        overrides = [*args.overrides, *for_weights, *_overrides_for_allocator(config)]
        config = load_config(args.config, overrides)
        inputs.check_model(config.model.name)
        with SampleStore.opened(output) as store:
            store.begin(SampleBasis.of(config, goal, data), config)
            if sft:
                require_own_export(sft, store)
            store.state.file_stamps = stamps
            store.commit()
            is_finished, done = store.is_finished, store.state.counts.rows
        status = 0
        if is_finished:
            print(f"{output} is already complete", flush=True)
        else:
            resuming = f"; resuming after {done:,} of them" if done else ""
            print(f"sampling {data.rows:,} rows with {goal}{resuming}", flush=True)
            arguments = ["sample", str(args.config.absolute()), f"--output={output}", "--launched"]
            status = launch(config, [*arguments, *overrides], folder / "logs", processes=1)
        with SampleStore.opened(output) as store:
            _report(store, config, status, sft)
    return status


def sample_as_client(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    urls = launched_urls(config)
    assert urls
    sample(config, urls, args.output)
    return 0


def _check_outputs(config: Config, output: Path, sft: Path | None) -> None:
    sources = (*config.data.train_sources, *config.data.eval_sets.values())
    for flag, path in {"--output": output, "--sft": sft}.items():
        if path is None:
            continue
        if path.is_dir() or (path.exists() and not path.is_file()):
            raise VigorError(f"{flag}: {path} is not a regular file; name one, such as rows.jsonl")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise VigorError(f"{flag} is written as JSON Lines; end its name with .jsonl")
        if any(path.resolve() == Path(source.path).resolve() for source in sources):
            raise VigorError(f"{flag}: {path} is one of the config's data files; name another")
    if sft and sft.resolve() == output.resolve():
        raise VigorError("--sft and --output name the same file")
    require_own_file(output)


def _check_inputs(config: Config) -> None:
    """Held-out sets are not sampled, so they need not exist."""
    config = config.model_copy(update={"data": config.data.model_copy(update={"eval": None})})
    inputs.check_files(config)
    inputs.check_reward_files(config)
    inputs.check_agent_files(config)
    inputs.check_data(config)


def _check_engines_are_free(config: Config) -> None:
    """A run and a sample can share engines only through one allocator."""
    if config.allocator.url or not RunFolder(config.run.dir).is_claimed():
        return
    if config.engine.url:
        raise VigorError(
            f"the run in {config.run.dir} is training, and a second allocator on engine.url could "
            "upset its weight pushes; wait for it, or give --engine.url null to start an engine. "
            "If that run has other engines, give another --run.dir"
        )
    if visible_gpus():
        Display().warn(f"the run in {config.run.dir} is training; keep this command off its GPUs")


def _overrides_for_allocator(config: Config) -> list[str]:
    if config.allocator.url:
        return []
    # With the config's Redis and namespace, it would join the pool of the config's run.
    own_pool = ["--allocator.redis=null", f"--allocator.namespace=sample-{secrets.token_hex(6)}"]
    # Other batches fill the engines, so looking ahead could only waste rollouts.
    is_chosen = "lookahead" in config.allocator.model_fields_set
    return own_pool + ([] if is_chosen else ["--allocator.lookahead=false"])


@contextlib.contextmanager
def _overrides_for_weights(
    config: Config, args: argparse.Namespace, scratch: Path
) -> Iterator[list[str]]:
    if args.model or args.step is not None:
        shutil.rmtree(scratch, ignore_errors=True)  # A command that was killed leaves its export.
        with chosen_weights(config, args, scratch) as weights:
            yield weights.overrides
        return
    run = RunFolder(config.run.dir)
    is_given = Path(config.model.adapter or config.model.name).is_relative_to(run.path)
    if config.starts_engines and run.model.is_dir() and not is_given:
        trained = run.adapter if run.adapter.is_dir() else run.model
        print(f"the model is {config.model.name}; for the trained one, give --model {trained}")
    yield []


def _report(store: SampleStore, config: Config, status: int, sft: Path | None) -> None:
    display, counts, basis = Display(), store.state.counts, store.state.basis
    failed, cause = store.failures()
    if status:
        if counts.rows or status > 128:
            display.say(
                f"stopped with {counts.rows:,} of {basis.rows:,} rows done; "
                "run the same command to go on"
            )
        return
    if not counts.rows:
        raise VigorError(f"no row could be scored; the first was {cause}")
    for line in summary_lines(counts, basis.goal, str(store.output)):
        display.say(line)
    if sft:
        display.say(f"wrote {export_pairs(sft, store):,} prompt and completion pairs to {sft}")
    display.warn(*summary_warnings(counts, config.batch.success_threshold))
    if failed:
        display.warn(
            f"{failed:,} rows could not be scored, and are not written; the same command tries "
            f"them again. The first was {cause}"
        )
