"""`vigor doctor CONFIG`: the quick checks here, and the others with the services running."""

import argparse

from vigor_cli.arguments import add_config_arguments
from vigor_cli.launching import claimed_by_rank_0, launch, launched_urls
from vigor_cli.references import check_references
from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config
from vigor_trainer.doctor.checklist import Checklist
from vigor_trainer.inputs import check_data, check_files, check_model, check_packages
from vigor_trainer.model_checks import check_trainable
from vigor_trainer.store.folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config, checklist = load_config(args.config, args.overrides), Checklist()
    if urls := launched_urls(config):
        with claimed_by_rank_0(config):
            from vigor_trainer.doctor.examination import examine

            examine(config, urls, checklist)
        return 1 if checklist.failures else 0

    checklist.note("config", str(args.config), mark="ok")
    has_rows = checklist.check("files", lambda: check_files(config), "correct the path")
    has_rows = has_rows and _has_usable_rows(config, checklist)
    if checklist.check("model", lambda: check_model(config.model.name), "correct model.name"):
        checklist.check("trainable", lambda: check_trainable(config), "change that in the config")
    checklist.check("packages", lambda: check_packages(config), "install it, or turn it off")
    checklist.check("run folder", lambda: _state_of_folder(config), "choose another run.dir")
    if has_rows:
        fix = "map the right columns in [data], or give the verifier the packages that tests import"
        checklist.check("solutions", lambda: check_references(config), fix)
    if not checklist.failures:
        arguments = ["doctor", str(args.config.absolute()), *args.overrides]
        try:
            logs = config.run.dir / "logs" / "doctor"
            checklist.failures += launch(config, arguments, logs, config.trainer.processes)
        except VigorError as error:
            checklist.fail(
                "services", error, "correct [engine], [allocator], [verifier] or [agent]"
            )
    print("Not ready: later checks may have been left out." if checklist.failures else "Ready.")
    return 1 if checklist.failures else 0


def _has_usable_rows(config: Config, checklist: Checklist) -> bool:
    """Prints only a failure, since the data is counted later, with the tokenizer."""
    try:
        check_data(config)
    except VigorError as error:
        checklist.fail("data", error, "mend the file, or map its columns in [data]")
        return False
    return True


def _state_of_folder(config: Config) -> str:
    folder = RunFolder(config.run.dir)
    with folder.claimed():
        if folder.is_finished(config):
            return folder.finished_note()
    steps = folder.checkpoints.steps()
    return f"{folder.path} will resume after step {steps[-1]}" if steps else f"{folder.path} is new"
