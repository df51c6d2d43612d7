"""Describes what the compression tools are to do. Flags and TorchWrapper's configs both become a recipe."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from lockstep._base.errors import UsageError, choices

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class Budget(_Settings):
    of: Literal["macs", "size"]
    amount: float
    is_share: bool


def _budget(given: object) -> object:
    if not isinstance(given, str):
        return given
    found = re.fullmatch(r"(macs|size)=([0-9]*\.?[0-9]+)(%|[kmg]?b?)", given.lower().replace(" ", ""))
    if found and (amount := float(found[2])):
        if found[3] == "%" and amount < 100:
            return {"of": found[1], "amount": amount / 100, "is_share": True}
        if found[3] != "%":
            is_share = not found[3] and amount < 1
            return {"of": found[1], "amount": amount * _UNITS[found[3].removesuffix("b")], "is_share": is_share}
    raise ValueError("write it as macs=50%, macs=300M, size=25% or size=4MB, above 0 and below 100%")


class Pruning(_Settings):
    budget: Annotated[Budget, BeforeValidator(_budget)] = Budget(of="macs", amount=0.5, is_share=True)
    channel_multiple: Annotated[int, Field(ge=1)] | None = None
    gym: bool = False


class Quantization(_Settings):
    calibration: Literal["max", "percentile", "kl_divergence", "global_scale"] = "percentile"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.999
    global_scale: Annotated[float, Field(gt=0)] = 8.0
    weight_scale: Literal["per_channel", "per_tensor", "power2"] = "per_channel"
    # With 8, two products can overflow the 16 bits in which a CPU without VNNI adds them.
    weight_bits: Annotated[int, Field(ge=2, le=8)] = 7
    activation_bits: Annotated[int, Field(ge=2, le=8)] = 8
    skip_conv: tuple[int | str, ...] = (0,)
    skip_dense: tuple[int | str, ...] = ()
    dynamic: bool = False
    attention: bool = False
    budget: Annotated[Budget | None, BeforeValidator(_budget)] = None
    gym: bool = False


class Distillation(_Settings):
    epochs: Annotated[int, Field(ge=1)] = 2
    batch_size: Annotated[int, Field(ge=1)] = 32
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop"] = "adam"
    opt_config: dict[str, JsonValue] = {}


class Recipe(_Settings):
    prune: Pruning | None = None
    quantize: Quantization | None = None
    distill: Distillation | None = None
    return_to_float: bool = False
    calibration_samples: Annotated[int, Field(ge=1)] = 64

    @property
    def needs_samples(self) -> bool:
        """Says whether a tool calibrates or searches on samples."""
        calibrates = self.quantize and not self.quantize.dynamic and self.quantize.calibration != "global_scale"
        return bool(calibrates) or any(tool and tool.gym for tool in (self.prune, self.quantize))

    def check(self) -> "Recipe":
        if self.distill and not (self.prune or self.quantize):
            raise UsageError("distilling repairs what another tool has lost: prune or quantize too")
        if (quantize := self.quantize) and quantize.dynamic and quantize.activation_bits != 8:
            raise UsageError("dynamic quantization has 8 bits for activations, and no other width")
        if quantize and quantize.budget and quantize.budget.of == "macs":
            raise UsageError("quantizing saves no MACs: prune too, or give a budget of size")
        if quantize and quantize.dynamic and quantize.attention:
            raise UsageError("attention's products are quantized with calibrated ranges, so not with --dynamic")
        if self.return_to_float and not quantize:
            raise UsageError("--return-to-float goes with --quantize")
        if self.return_to_float and quantize and quantize.budget:
            raise UsageError("--return-to-float would undo --budget: give one of them")
        if quantize and quantize.dynamic and quantize.gym:
            raise UsageError("dynamic quantization has no scales for the gym to search")
        return self


_Kind = TypeVar("_Kind", bound=_Settings)


def parse(kind: type[_Kind], given: Mapping[str, Any], named: Callable[[str], str]) -> _Kind:
    """Validates settings, of which None keeps its default. `named` says what the user calls a setting."""
    for name in given.keys() - kind.model_fields.keys():
        raise UsageError(f"{named(name)} is no setting: {choices(name, kind.model_fields)}")
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name, cause = str(first["loc"][0]), first["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        raise UsageError(f"{named(name)} {given[name]}: {cause}") from None
