"""The init container of a pod of the chart. It writes the launch file of that pod's service."""

from pathlib import Path

from vigor_cli.deploy.launch_files import (
    ALLOCATOR_PORT,
    VERIFIER_PORT,
    LaunchFolder,
    check_deployable,
)
from vigor_cli.fetching import fetch_model
from vigor_cli.stack import launches
from vigor_trainer.config import Config


def prepare_pod(service: str, config: Config, out: Path) -> None:
    check_deployable(config, "trainer.args")
    folder = LaunchFolder(out)
    if service == "engine":
        # A pod's GPUs are numbered from 0, whichever of the node's they are.
        gpus = [str(index) for index in range(config.engine.tensor_parallel)]
        folder.write(folder.engine_specs(config, fetch_model(config.model.name), [gpus]))
    elif service == "verifier":
        folder.write([folder.spec_of(launches.verifier_launch(config, VERIFIER_PORT))])
    elif service == "agents":
        # The pod's variables name the allocator and the verifier.
        folder.write(folder.agents_specs(config, fetch_model(config.model.name), [], []))
    else:
        # The pod's variables name the engines and verifiers.
        launch = launches.allocator_launch(config.allocator, ALLOCATOR_PORT, [], [])
        folder.write([folder.spec_of(launch)])
