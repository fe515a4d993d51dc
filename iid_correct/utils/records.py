"""The base class of validated records."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """An immutable record that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace_fields(self, **changes: object) -> Self:
        """Return a copy with `changes`. Unlike `model_copy`, it validates the new values."""
        return self.model_validate(dict(self) | changes)


def summarize_validation_error(error: ValidationError) -> str:
    """Format the first error as ``key: message``."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    message = "unknown key" if details["type"] == "extra_forbidden" else details["msg"]
    return f"{key}: {message}" if key else message
