"""Downloads a model once, for engines that cannot reach the network."""

from pathlib import Path

from huggingface_hub import snapshot_download

from vigor_proto import VigorError
from vigor_proto.errors import first_line
from vigor_trainer.inputs import check_model

_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def fetch_model(name: str) -> Path:
    check_model(name)
    if Path(name).is_dir():
        return Path(name).resolve()
    try:
        folder = Path(snapshot_download(name, allow_patterns=_MODEL_FILES))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # The hub's client raises many unrelated types.
        raise VigorError(f"cannot download {name}: {first_line(error)}") from None
    return folder
