"""Defines what all parts of a report have in common."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_LONGEST_REPR = 200


class _Count(int):
    def __repr__(self) -> str:
        return f"<{self:d} items>"


class Record(BaseModel):
    # A later release's fields are kept. NaN is written as null.
    model_config = ConfigDict(
        extra="allow", defer_build=True, ser_json_inf_nan="null", allow_inf_nan=False, protected_namespaces=()
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leaves out what is empty, and counts what is long, since a result holds thousands of samples."""
        for name, value in super().__repr_args__():
            is_many = isinstance(value, list | dict)
            if is_many and len(repr(value)) > _LONGEST_REPR:
                yield name, _Count(len(value))
            elif value or not (is_many or value is None or value == ""):
                yield name, value
