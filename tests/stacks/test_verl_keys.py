from importlib.util import find_spec
from pathlib import Path

import yaml

from tests.support.key_table import UNSTATED, key_table


def test_the_keys_of_verl_in_the_manual_exist_with_the_defaults_shown():
    package = Path(find_spec("verl").origin).parent
    config = yaml.safe_load((package / "trainer/config/_generated_ppo_trainer.yaml").read_text())
    shown = {key: default for row in key_table() for key, default in row.verl.items()}
    assert len(shown) > 30
    for key, default in shown.items():
        value = config
        for part in key.split("."):
            value = value[part]
        assert default in (UNSTATED, value), key
