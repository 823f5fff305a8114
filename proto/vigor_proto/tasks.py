"""Tasks: what a completion is judged against.

In a batch, a task of the wrong shape gives its prompt the outcome `error`. So does one that is well
formed and still unusable, such as an empty answer, which the verifier calls `invalid_task`.
"""

import hashlib
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, model_validator

from vigor_proto.base import Name, Strict
from vigor_proto.limits import LARGEST_INLINE_TESTS, MAX_SEQUENCE_TOKENS, MAX_TEST_CASES
from vigor_proto.rewards import PartName

OPTION_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
MAX_TASK_PARTS = 16
MAX_WEIGHT = 1e6

AnswerFormat = Literal["any", "stated", "boxed", "hash", "answer_line", "answer_tags"]
ReplyFormat = Literal[
    "boxed", "hash", "answer_line", "answer_tags", "code_block", "think", "think_answer"
]
Rubric = Annotated[str, Field(min_length=1, max_length=100_000)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def _require_tag(schema: dict[str, Any]) -> None:
    tag = next(iter(schema["properties"]))
    schema["required"] = [tag, *schema.get("required", [])]


class _Tagged(Strict):
    """Its first field says which kind it is. Python fills that in; JSON has to give it."""

    model_config = ConfigDict(json_schema_extra=_require_tag)


class MathTask(_Tagged):
    type: Literal["math"] = "math"
    answer: str = Field(coerce_numbers_to_str=True)
    """The gold answer, as LaTeX or plain text."""
    format: AnswerFormat = "any"
    """How the answer must be given. `stated` takes any marker; `any` also takes the last number."""
    tolerance: float = Field(0, ge=0, lt=1)
    """The relative error allowed in a number, for gold answers that were rounded."""
    starts_in_reasoning: bool = False
    """The prompt ends in an open `<think>`. Needed only where the item's `prompt` hides that."""
    second_opinion: bool = False
    """Ask the verifier's judge about a final answer that the rules refuse."""


class ChoiceTask(_Tagged):
    type: Literal["choice"] = "choice"
    options: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(
        min_length=2, max_length=len(OPTION_LETTERS)
    )
    """In the prompt's order and without their letters: the first is A."""
    answer: str = Field(pattern="^[A-Z]$")
    """The letter of the right option."""
    format: AnswerFormat = "any"
    """How the answer must be given, as for math."""


class StdioCase(Strict):
    input: str
    output: str


class StdioTests(_Tagged):
    style: Literal["stdio"] = "stdio"
    cases: list[StdioCase] = Field(max_length=MAX_TEST_CASES)
    ignore_case: bool = False
    """Upper and lower case match, as `YES` and `Yes` do in many contests."""
    ignore_spacing: bool = False
    """Only the words count, and not the spaces or line breaks between them."""
    checker: str | None = Field(None, max_length=2**20)
    """Python that defines `check(input, expected, output) -> bool`, for a problem with several
    right outputs. It replaces the comparison."""


class CallCase(Strict):
    args: list[Any]
    expected: Any


class CallTests(_Tagged):
    style: Literal["call"] = "call"
    function: str
    cases: list[CallCase] = Field(max_length=MAX_TEST_CASES)


class AssertTests(_Tagged):
    style: Literal["assert"] = "assert"
    setup: str = ""
    cases: list[str] = Field(max_length=MAX_TEST_CASES)


class StoredTests(_Tagged):
    """A test set sent once to `PUT /v1/test-sets/{sha256}`, named by the hash of that body."""

    style: Literal["stored"] = "stored"
    sha256: Sha256


InlineTests = Annotated[StdioTests | CallTests | AssertTests, Field(discriminator="style")]


class CodeTask(_Tagged):
    type: Literal["code"] = "code"
    language: Literal["python", "cpp"] = "python"
    """C++ is judged by `stdio` tests only."""
    tests: StdioTests | CallTests | AssertTests | StoredTests = Field(discriminator="style")
    scoring: Literal["all_pass", "pass_rate"] = "all_pass"
    time_limit_s: float = Field(6, gt=0, le=120)
    """For each test."""
    memory_limit_mb: int = Field(1024, ge=16, le=16_384)
    prefix: str = ""
    """Code put before the program: imports that it may assume, or a signature that it continues."""

    def with_stored_tests(self, test_sets: dict[str, bytes]) -> "CodeTask":
        """Replaces a large test set by its hash, and adds its body to `test_sets` under that."""
        # A set that uses none of these keeps the body, and so the hash, that 0.1.0 gave it.
        options = ("ignore_case", "ignore_spacing", "checker")
        unused = {name for name in options if getattr(self.tests, name, None) in (None, False)}
        if len(body := self.tests.model_dump_json(exclude=unused).encode()) <= LARGEST_INLINE_TESTS:
            return self
        stored = StoredTests(style="stored", sha256=hashlib.sha256(body).hexdigest())
        test_sets[stored.sha256] = body
        return self.model_copy(update={"tests": stored})


class GymTask(_Tagged):
    """A problem of the reasoning-gym library, which that library's own scorer grades."""

    type: Literal["gym"] = "gym"
    dataset: Name
    """The name under which the library registers it, such as `countdown`."""
    entry: dict[str, Any]
    """The item as the library made it, with its `question`, `answer` and `metadata`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The dataset's settings where they are not the defaults. A few scorers read them."""
    partial_credit: bool = False
    """Use a score below 1 as it is, and not as 0. Most scorers give 0.5 to `12` for `1`."""


class CustomTask(_Tagged):
    type: Literal["custom"] = "custom"
    name: Name
    """A reward function that the verifier's operator installed."""
    data: Any = Field(default_factory=dict)
    prompt: str | list[dict[str, Any]] | None = None
    """Given to the function in place of the item's prompt, which a batch of token ids lacks."""


class JudgeTask(_Tagged):
    """The verifier's judge, a language model, scores the reply from 0 to 1."""

    type: Literal["judge"] = "judge"
    rubric: Rubric
    reference: str | None = Field(None, coerce_numbers_to_str=True)
    """A good answer, for the judge to compare with."""


class FormatTask(_Tagged):
    """1 if the reply has the form, whatever its answer, and otherwise 0."""

    type: Literal["format"] = "format"
    format: ReplyFormat


class LengthTask(_Tagged):
    """DAPO's penalty: 0 up to `max_tokens - buffer` tokens, falling to -1 at `max_tokens`."""

    type: Literal["length"] = "length"
    max_tokens: int = Field(ge=1, le=MAX_SEQUENCE_TOKENS)
    buffer: int = Field(ge=1)

    @model_validator(mode="after")
    def _buffer_fits(self) -> Self:
        if self.buffer > self.max_tokens:
            raise ValueError(f"buffer ({self.buffer}) exceeds max_tokens ({self.max_tokens})")
        return self


class EpisodeTask(_Tagged):
    """The prompt's agent gives the reward."""

    type: Literal["episode"] = "episode"


SingleTask = (
    MathTask
    | ChoiceTask
    | CodeTask
    | GymTask
    | CustomTask
    | JudgeTask
    | FormatTask
    | LengthTask
    | EpisodeTask
)


class RewardPart(Strict):
    task: SingleTask = Field(discriminator="type")
    weight: float = Field(1, ge=-MAX_WEIGHT, le=MAX_WEIGHT)


class PartsTask(_Tagged):
    """A weighted sum. The part named `correct` decides whether a rollout is correct."""

    type: Literal["parts"] = "parts"
    parts: dict[PartName, RewardPart] = Field(min_length=1, max_length=MAX_TASK_PARTS)


class ExternalTask(_Tagged):
    """The caller scores it, by answering the stream's `reward_request` lines."""

    type: Literal["external"] = "external"


VerifiedTask = Annotated[SingleTask | PartsTask, Field(discriminator="type")]
Task = Annotated[SingleTask | PartsTask | ExternalTask, Field(discriminator="type")]

T = TypeVar("T", bound=Task)


def single_tasks(task: Task) -> list[SingleTask | ExternalTask]:
    """The tasks of its parts, or else the task itself."""
    return [part.task for part in task.parts.values()] if isinstance(task, PartsTask) else [task]


def with_stored_tests(task: T, test_sets: dict[str, bytes]) -> T:
    """`CodeTask.with_stored_tests`, for a task of any type."""
    if isinstance(task, CodeTask):
        return task.model_copy(update={"tests": task.with_stored_tests(test_sets).tests})
    if not isinstance(task, PartsTask):
        return task
    parts = {
        name: part.model_copy(update={"task": with_stored_tests(part.task, test_sets)})
        for name, part in task.parts.items()
    }
    return task.model_copy(update={"parts": parts})
