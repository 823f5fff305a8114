"""For routes that read a large body themselves, away from the event loop."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fastapi import FastAPI
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from vigor_proto.errors import FieldFault, describe_faults, field_faults
from vigor_service.problems import ProblemError

M = TypeVar("M", bound=BaseModel)

_REFERENCE = "#/components/schemas/{model}"


def invalid(faults: Sequence[FieldFault]) -> ProblemError:
    return ProblemError(422, describe_faults(faults), errors=faults)


def validated(model: type[M], value: Any, field: str = "") -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise invalid(field_faults(error.errors(include_input=False), field)) from None


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`. Give the model to `document` too."""
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document(
    app: FastAPI, *, read: Sequence[type[BaseModel]], written: Sequence[type[BaseModel]]
) -> None:
    """Adds to the app's OpenAPI document the models that routes read or write by themselves."""
    declared = app.openapi
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(m, "validation") for m in read]
    models += [(m, "serialization") for m in written]

    def openapi() -> dict[str, Any]:
        _, added = models_json_schema(models, ref_template=_REFERENCE)
        components = declared()["components"]
        components["schemas"] = dict(sorted((added["$defs"] | components["schemas"]).items()))
        return declared()

    app.openapi = openapi  # type: ignore[method-assign]
