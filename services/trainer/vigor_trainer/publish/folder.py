"""Versions of the weights as model folders, each of which appears whole or not at all."""

import copy
import json
import re
import secrets
import shutil
import struct
import threading
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vigor_proto import VigorError
from vigor_trainer.publish.tensors import Bundle, NamedTensors, bundles, checkpoint_tensors

SHARD_BYTES = 2**30
_OURS = re.compile(r"\.?v\d+-[0-9a-f]{8}")
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_model(
    folder: Path, model: PreTrainedModel, tensors: NamedTensors, dtype: torch.dtype | None = None
) -> None:
    """Writes what `from_pretrained` loads, holding no more than a shard in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(model.config)
    config.dtype = _write_shards(folder, checkpoint_tensors(model, tensors, dtype))
    # FSDP2 swaps the model's class for a subclass that no engine knows.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses settings that published models do have.
    model.generation_config.to_json_file(folder / "generation_config.json")


class VersionFolders:
    """Keeps the version in use and those written since. Only one run may use `root`."""

    def __init__(
        self,
        root: Path,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        dtype: torch.dtype | None,
    ) -> None:
        self._root = root.resolve()
        self._model = model
        self._tokenizer = tokenizer
        self._dtype = dtype
        self._lock = threading.Lock()
        self._needed: list[Path] = []
        self._spare: Path | None = None

    def write(self, tensors: NamedTensors, version: int) -> Path:
        # Never the name of an earlier folder, which an engine or a network mount may remember.
        folder = self._root / f"v{version}-{secrets.token_hex(4)}"
        draft = _hidden(folder)
        with self._lock:
            try:
                self._fill(draft, tensors)
                draft.rename(folder)
            except OSError as error:
                raise VigorError(f"cannot write weights to {self._root}: {error}") from error
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            self._needed.append(folder)
        return folder

    def retire_before(self, folder: Path) -> None:
        """Removes what is older than the version that the engines now hold."""
        with self._lock:
            place = self._needed.index(folder)
            if place and self._spare is None:
                previous = self._needed[place - 1]
                self._spare = previous.rename(_hidden(previous)) if previous.exists() else None
            del self._needed[:place]
            for old in self._root.iterdir():
                if _OURS.fullmatch(old.name) and old not in (*self._needed, self._spare):
                    shutil.rmtree(old, ignore_errors=True)

    def close(self) -> None:
        if self._spare:
            shutil.rmtree(self._spare, ignore_errors=True)
            self._spare = None

    def _fill(self, draft: Path, tensors: NamedTensors) -> None:
        # Writing over a retired version's files takes half the time of writing new ones.
        spare, self._spare = self._spare, None
        if spare and spare.exists():
            spare.rename(draft)
        else:
            draft.mkdir(parents=True)
            self._tokenizer.save_pretrained(draft)
        write_model(draft, self._model, tensors, self._dtype)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}")


def _write_shards(folder: Path, tensors: NamedTensors) -> torch.dtype:
    """Writes the shards and their index, and returns the dtype of the largest tensor."""
    shard_of: dict[str, str] = {}
    sizes: list[tuple[int, torch.dtype]] = []
    for number, bundle in enumerate(bundles(tensors, SHARD_BYTES), 1):
        shard = f"model-{number:05}.safetensors"
        _write_safetensors(folder / shard, bundle)
        shard_of |= dict.fromkeys(bundle, shard)
        sizes += [(tensor.nbytes, tensor.dtype) for tensor in bundle.values()]
    index = {"metadata": {"total_size": sum(size for size, _ in sizes)}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return max(sizes, key=lambda pair: pair[0])[1]


def _write_safetensors(path: Path, bundle: Bundle) -> None:
    """The library can only write a new file; this writes over an old one."""
    # Widest elements first, so that each tensor is aligned.
    ordered = sorted(bundle.items(), key=lambda item: -item[1].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-(8 + len(encoded)) % 64)
    if path.exists() and path.stat().st_nlink > 1:
        path.unlink()  # Someone kept this version by a hard link.
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, tensor in ordered:
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.truncate()
