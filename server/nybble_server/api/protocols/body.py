"""What all request bodies share. Unknown fields pass and null means unset, as in vLLM."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
import regex
from pydantic import BaseModel, ConfigDict, Field, model_validator

from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json
from nybble_server.text.json_input import read_json_object

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

_NULL = {"type": "null"}
_HALF_SURROGATE = regex.compile(
    rb"""
    (?: \\\\ | \\u[dD][89abAB].. \\u[dD][c-fC-F].. ) (*SKIP)(*FAIL)  # passes over an escaped backslash or a whole pair
    | \\u[dD][89a-fA-F][0-9a-fA-F]{2}
    """,
    regex.VERBOSE,
)


def read_json(data: bytes | bytearray) -> Json:
    """Decode a client's JSON object. Half a surrogate pair, which a client leaves when it cuts text, becomes U+FFFD."""
    return read_json_object(data, _decode)


def _decode(data: bytes | bytearray) -> Any:
    """pydantic's decoder is fast, and refuses half a surrogate pair. Only what it refuses is searched for them."""
    try:
        return pydantic_core.from_json(data)
    except ValueError:
        return pydantic_core.from_json(_HALF_SURROGATE.sub(rb"\\ufffd", bytes(data), concurrent=True))


def _document_nulls(schema: Json) -> None:
    """Make a body's JSON schema say that any optional field may be null."""
    for name, field in schema["properties"].items():
        if name in schema.get("required", ()) or _NULL in field.get("anyOf", ()):
            continue
        notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
        alternatives = field.get("anyOf", [field])
        schema["properties"][name] = {"anyOf": [*alternatives, _NULL], **notes}


class Body(BaseModel):
    """A JSON object in a request."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_document_nulls)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @property
    def extras(self) -> Json:
        """The fields that the schema does not name."""
        return self.model_extra or {}

    def refuse(self, unsupported: dict[str, tuple[object, ...]]) -> None:
        """Refuse fields that we do not implement. Each comes with those of its values that ask for nothing."""
        for name, value in self.extras.items():
            is_set = value or name == "prompt_logprobs"  # whose 0 asks for the prompt's own scores
            if is_set and name in unsupported and value not in unsupported[name]:
                raise RequestError(f"This server does not implement {name}.", "Leave it out.", name)


class ModelBody(Body):
    """A whole request body, which may name the model."""

    model: str | None = Field(
        None, description="Optional. The served model or one of its LoRA adapters. Any other gets 404."
    )


class TextPart(Body):
    """A part of a message's content. The parts are joined with newlines."""

    type: Literal["text"]
    text: str
