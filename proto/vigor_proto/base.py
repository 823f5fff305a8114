"""Base classes of the wire types."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**53)]


class Strict(BaseModel):
    """Something a user writes. An unknown key is a mistake, so it is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Reply(BaseModel):
    """Something a server writes. Unknown keys are skipped, so old clients read new servers."""

    model_config = ConfigDict(extra="ignore", use_attribute_docstrings=True)


class Method(BaseModel):
    """A method by name. Its other keys are validated by that method's own settings."""

    model_config = ConfigDict(extra="allow")

    name: Name
