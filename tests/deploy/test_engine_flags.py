"""Every command line that we give vLLM or SGLang, through that server's own parser."""

import json
import subprocess

import pytest

from tests.support.processes import ROOT
from vigor_cli.stack.launches import engine_launch
from vigor_trainer.config.learning import LoraConfig
from vigor_trainer.config.services import EngineConfig

PARSERS = {
    "vllm": """
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
""",
    "sglang": """
from argparse import ArgumentParser
from sglang.srt.server_args import ServerArgs
parser = ArgumentParser()
ServerArgs.add_cli_args(parser)
""",
}
REPORT = """
import json, sys
parser.allow_abbrev = False
print(json.dumps([parser.parse_known_args(flags)[1] for flags in json.loads(sys.argv[1])]))
"""


def command_lines(kind):
    """Compose and the chart start their engines by `engine_launch` too."""
    config = EngineConfig(kind=kind, args=["--served-model-name", "team/model"])
    yield engine_launch(config, "model", 8000, ["0"], lora=LoraConfig()).command
    for settings in ({"colocate": True}, {"transport": "broadcast", "memory_fraction": 0.8}):
        config = EngineConfig(kind=kind, context_length=4096, **settings)
        yield engine_launch(config, "model", 8000, ["0"]).command


@pytest.mark.parametrize("kind", PARSERS)
def test_the_server_knows_every_flag(kind):
    lines = [words[3:] for words in command_lines(kind)]
    lines.append([*lines[0], "--no-such-flag"])
    done = subprocess.run(
        [
            ROOT / f".cache/engines/{kind}/bin/python",
            "-c",
            PARSERS[kind] + REPORT,
            json.dumps(lines),
        ],
        env={"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [[], [], [], ["--no-such-flag"]]
