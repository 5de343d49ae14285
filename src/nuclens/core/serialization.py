"""Helpers for the files that nuclens stores: explicit keys, validation messages and format versions."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nuclens.core.errors import UsageError


class StoredModel(BaseModel):
    """Base class of immutable values that are stored as JSON. Each field uses `declare_json_key`."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, defer_build=True)


def declare_json_key(key: str) -> Any:
    """Return `Annotated` metadata that sets a field's JSON key to `key`, independent of the field name."""
    return Field(validation_alias=key, serialization_alias=key)


def format_validation_error(error: ValidationError) -> str:
    """Format the first validation error in `error` as `KEY: MESSAGE`."""
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".removeprefix(": ")


def check_format_version(name: object, version: int, supported_version: int) -> None:
    """Raise `UsageError` if the format `version` of the file `name` exceeds `supported_version`."""
    if version > supported_version:
        raise UsageError(
            f"{name} is from a newer nuclens (format version {version}). Upgrade nuclens to use it."
        )
