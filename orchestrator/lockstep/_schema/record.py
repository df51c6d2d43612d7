"""Defines what all parts of a report have in common."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Record(BaseModel):
    # A later release's fields are kept. NaN is written as null.
    model_config = ConfigDict(
        extra="allow", defer_build=True, ser_json_inf_nan="null", allow_inf_nan=False, protected_namespaces=()
    )
