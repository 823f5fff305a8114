"""What a config names outside itself: the tokenizer, the model's context, and the datasets."""

import contextlib
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from vigor_proto import VigorError
from vigor_proto.errors import first_line
from vigor_trainer.config import Config
from vigor_trainer.data import Dataset, Example, load_dataset
from vigor_trainer.data.config import HUB_PREFIX, DataConfig, SourceConfig, is_a_path
from vigor_trainer.data.loading import Loader, ProgressCallback
from vigor_trainer.data.migration import may_read_differently
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.model_checks import check_trainable
from vigor_trainer.rewards import check_rows, needs_rows, reading_config

# Enough for about 100,000 rows. A fault further on is found when the data is loaded.
_EARLY_READING_S = 3.0


def check_inputs(config: Config, read_data: bool = True) -> None:
    """The quick checks of a run, which come before any service is started."""
    check_files(config)
    check_reward_files(config)
    check_agent_files(config)
    check_packages(config)
    check_model(config.model.name)
    check_trainable(config)
    if read_data:
        check_data(config)


def check_files(config: Config, training: bool = True) -> None:
    sources = [("data.train", source.path) for source in config.data.train_sources if training]
    sources += [(f"data.eval ({name})", s.path) for name, s in config.data.eval_sets.items()]
    for key, source in sources:
        if is_a_path(source) and not Path(source).exists():
            raise VigorError(
                f"{key}: there is no {source}, here or beside the config "
                f"(a dataset of the Hugging Face Hub is written {HUB_PREFIX}NAME:SPLIT)"
            )


def check_reward_files(config: Config) -> None:
    """A verifier that already runs has files of its own."""
    for name, part in () if config.verifier.url or config.allocator.url else config.rewards.items():
        file = (part.function or "").rpartition(":")[0]
        if file.endswith(".py") and not Path(file).is_file():
            raise VigorError(
                f"rewards.{name}.function: there is no {file}, here or beside the config"
            )


def check_agent_files(config: Config) -> None:
    if config.agent:
        sources = (reference.rpartition(":")[0] for reference in config.agent.references)
        for file in (*(Path(s) for s in sources if s.endswith(".py")), *config.agent.templates):
            if not file.is_file():
                raise VigorError(f"[agent]: there is no {file}, here or beside the config")


def check_data(config: Config, training: bool = True) -> None:
    """Reads each source without the tokenizer, whose import alone takes seconds."""
    sources = [*(config.data.train_sources if training else []), *config.data.eval_sets.values()]
    for source in sources:
        reader, has_usable = SourceReader(source.path, reading_config(config, source.config)), False
        deadline = time.monotonic() + _EARLY_READING_S / len(sources)
        for _, _, problem in reader.problems():
            has_usable = has_usable or problem is not None
            if has_usable and time.monotonic() > deadline:
                break
        if not has_usable:
            hint = (
                ". Rows with no answer need a function or a rubric in [rewards.correct], or "
                'task = { type = "none" } in [data]'
            )
            is_hinted = config.rewards or (config.agent and config.agent.tools)
            raise VigorError(f"{reader.nothing_usable()}{hint if is_hinted else ''}")


def check_packages(config: Config) -> None:
    wanted = {"tensorboard": config.logging.tensorboard, "wandb": config.logging.wandb_project}
    for package, is_wanted in wanted.items():
        if is_wanted and not find_spec(package):
            raise VigorError(f"[logging] asks for {package}: pip install 'vigor-rl[{package}]'")


def check_model(name: str) -> None:
    """Finds the model's `config.json`, without the seconds that importing transformers takes."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise VigorError(f"model.name: the folder {name} has no config.json")
        return
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
            hub.hf_hub_download(name, "config.json")
    except Exception as error:  # The Hub's client raises those of several libraries.
        raise VigorError(
            f"model.name: {name!r} is not a folder, and the Hugging Face Hub did not give it "
            f"({first_line(error)}); check the spelling, or set HF_TOKEN for a private model"
        ) from None


class Inputs:
    def __init__(
        self, config: Config, progress: ProgressCallback = lambda activity, share: None
    ) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._config, self._progress = config, progress
        self._train_set: Dataset | None = None
        name, trust = config.model.name, config.model.trust_remote_code
        with _loading(name):
            shape = AutoConfig.from_pretrained(name, trust_remote_code=trust).get_text_config()
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
            if config.agent and config.agent.chat_template:
                self.tokenizer.chat_template = config.agent.chat_template.read_text("utf-8-sig")
        contexts = (getattr(shape, "max_position_embeddings", None), config.engine.context_length)
        context = min(filter(None, contexts), default=None)
        self._max_prompt_tokens = context and context - 1
        self.warnings: list[str] = []

    def train_set(self) -> Dataset:
        self._train_set = self._load(self._config.data.train, self._config.data)
        return self._train_set

    def train_loader(self) -> Loader:
        """For a pass over the training rows that does not hold them all."""
        data = reading_config(self._config, self._config.data)
        return Loader(data.train_sources, self.tokenizer, self._max_prompt_tokens, keep_rows=True)

    def eval_sets(self) -> dict[str, Dataset]:
        """After `train_set`, it also warns of held-out prompts that are trained on."""
        sets = {
            name: self._load(s.path, s.config, name)
            for name, s in self._config.data.eval_sets.items()
        }
        if sets and self._train_set:
            trained = set(map(self._problem_of, self._train_set.examples)) - {b""}
            for name, held_out in sets.items():
                if leaked := sum(self._problem_of(each) in trained for each in held_out.examples):
                    self.warnings.append(
                        f"{leaked:,} of the {len(held_out.examples):,} held-out prompts of "
                        f"{name!r} are also in data.train, so its score will be too high"
                    )
        return sets

    def may_read_differently(self) -> bool:
        """Whether release 0.1.0 may have made another fingerprint of the same training data."""
        return may_read_differently(self._config.data, self.tokenizer)

    def _problem_of(self, example: Example) -> bytes:
        """An agent may take the problem from any column. With none, it goes by the seed."""
        if self._config.agent and not self._config.agent.tools:
            return to_json(example.row) if example.row else b""
        return example.tokens

    def _load(
        self,
        source: str | list[str | SourceConfig],
        config: DataConfig,
        held_out: str | None = None,
    ) -> Dataset:
        dataset = load_dataset(
            source,
            reading_config(self._config, config),
            self.tokenizer,
            self._max_prompt_tokens,
            self._progress,
            keep_rows=needs_rows(self._config),
        )
        check_rows(self._config, dataset.examples, held_out)
        self.warnings += dataset.warnings
        return dataset


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise VigorError(f"model.name: cannot load {name}: {first_line(error)}") from None
