"""`[rewards.NAME]` and `[judge]`: the parts of the reward, and the model that scores rubrics."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from vigor_proto.base import Strict
from vigor_proto.tasks import MAX_WEIGHT, ReplyFormat, Rubric
from vigor_trainer.config.services import Strings, Url


def names_a_function(function: str) -> str:
    source, _, name = function.rpartition(":")
    if not (source and name.isidentifier()):
        raise ValueError(f"{function!r} is not file.py:function or module:function")
    return function


class RewardConfig(Strict):
    """`[rewards.NAME]`: one part of the reward, which is the weighted sum of all of them."""

    weight: float = Field(1, ge=-MAX_WEIGHT, le=MAX_WEIGHT, strict=True)
    """At 0 the part is only logged. The part `correct` then still decides what is correct."""
    function: Annotated[str, AfterValidator(names_a_function)] | None = None
    """Your own, as `file.py:function` or `module:function`."""
    rubric: Rubric | None = None
    """What `[judge]` scores the reply by, from 0 to 1."""
    reference_column: str | None = None
    """With `rubric`: the column that holds a good answer, for the judge to compare with."""
    format: ReplyFormat | None = None
    """1 if the reply has this form, and otherwise 0."""
    overlong_buffer: int | None = Field(None, ge=1)
    """DAPO's length penalty: it falls from 0 to -1 over the last so many tokens that
    `sampling.max_tokens` allows."""
    sources: Strings = []
    """The part counts only for these sources and held-out sets, by name. Default: for all."""

    @property
    def kinds(self) -> list[str]:
        """The keys given that say what scores the part. With none, it is the row's own task."""
        keys = ("function", "rubric", "format", "overlong_buffer")
        return [key for key in keys if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len(self.kinds) > 1:
            raise ValueError(f"{' and '.join(self.kinds)} each need a part of their own")
        if self.reference_column and not self.rubric:
            raise ValueError("reference_column is for a part that has a rubric")
        return self


class JudgeConfig(Strict):
    """`[judge]`: any OpenAI-compatible server. Its key is the variable `VIGOR_JUDGE_API_KEY`."""

    url: Url | None = None
    """Such as `http://127.0.0.1:8000/v1`. A verifier given by URL has its own `--judge-url`."""
    model: str | None = None
    """The model's name on that server."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """The most calls at once. Default: 256."""
    options: dict[str, Any] = {}
    """More fields for each request, such as `max_tokens` or `reasoning_effort`."""
    second_opinion: bool = False
    """Ask the judge about each math answer that the rules refuse."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("give both url and model")
        return self
