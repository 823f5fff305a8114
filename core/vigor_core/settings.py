"""What every method shares: validated settings, chosen by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field, ValidationError

from vigor_proto.base import Method, Strict
from vigor_proto.errors import FieldFault, VigorError, describe_faults, field_faults
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT

Rollouts = Annotated[int, Field(ge=1, le=MAX_ROLLOUTS_PER_PROMPT)]
ComparableRollouts = Annotated[int, Field(ge=2, le=MAX_ROLLOUTS_PER_PROMPT)]
Share = Annotated[float, Field(ge=0, le=1)]


class SettingsError(VigorError, ValueError):
    """Settings that are invalid, or make no sense together. `faults` names the fields."""

    def __init__(self, *faults: FieldFault) -> None:
        super().__init__(describe_faults(faults))
        self.faults = list(faults)


def refusal(field: str, cause: str) -> SettingsError:
    return SettingsError(FieldFault(field=field, cause=cause))


class Settings(Strict):
    """A method. Its fields are its settings."""

    model_config = ConfigDict(frozen=True)

    name: ClassVar[str]

    def as_method(self) -> Method:
        """Its name and all its settings, in the form that requests and configs take."""
        return Method.model_validate({"name": self.name, **self.model_dump(mode="json")})


S = TypeVar("S", bound=Settings)


def by_name(*kinds: type[S]) -> dict[str, type[S]]:
    return {kind.name: kind for kind in kinds}


def build(field: str, method: Method, kinds: Mapping[str, type[S]]) -> S:
    """Validate `method`, which the user gave as `field`, against the kind that it names."""
    if method.name not in kinds:
        known = ", ".join(sorted(kinds))
        cause = f"unknown {field} {method.name!r}; choose from {known}"
        if (field, method.name.lower()) == ("strategy", "grpo"):
            cause += '. Plain GRPO is "uniform"'
        raise refusal(f"{field}.name", cause)
    kind = kinds[method.name]
    try:
        return kind.model_validate(method.model_extra or {})
    except ValidationError as error:
        errors = [_explained(fault, kind) for fault in error.errors()[:5]]
        raise SettingsError(*field_faults(errors, field)) from None


def _explained(fault: Mapping[str, Any], kind: type[Settings]) -> Mapping[str, Any]:
    if fault["type"] != "extra_forbidden":
        return fault
    known = ", ".join(kind.model_fields) or "none"
    return {**fault, "msg": f"{kind.name} has no such setting; it has {known}"}
