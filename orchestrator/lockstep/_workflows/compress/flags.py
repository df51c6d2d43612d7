"""Turns the flags of `compress` into a recipe."""

from collections.abc import Mapping
from typing import Any, TypeVar

from lockstep._base.errors import UsageError
from lockstep._config.compression import CompressFlags, Distillation, Pruning, Quantization, Recipe
from lockstep._config.options import Spec

_Spec = TypeVar("_Spec", bound=Spec)
_TOOLS: Mapping[str, type[Spec]] = {"--prune": Pruning, "--quantize": Quantization, "--distill": Distillation}
# Pruning and quantizing both have these.
_SHARED = ("--budget", "--gym")


def _parsed(kind: type[_Spec], given: Mapping[str, Any]) -> _Spec:
    return kind().with_options({one.key: given.get(one.flags[0]) for one in kind.options().values()})


def _quantization(given: Mapping[str, Any]) -> Quantization:
    own = dict(given)
    for flag, method in (("--percentile", "percentile"), ("--global-scale", "global_scale")):
        if flag in own and own.setdefault("--calibration", method) != method:
            raise UsageError(f"{flag} goes with --calibration {method}")
    if "--dynamic" in own and "--calibration" in own:
        raise UsageError("--dynamic takes its ranges from each call's own inputs, so it has no --calibration")
    if "--prune" in own:
        own["--budget"] = None
        own["--gym"] = "--gym" in own and "--dynamic" not in own
    return _parsed(Quantization, own)


def read_flags(values: Mapping[str, Any]) -> tuple[CompressFlags, Recipe]:
    """Takes the values by their flag's spelling, with None for one that is not given."""
    given = {flag: value for flag, value in values.items() if value is not None}
    flags = _parsed(CompressFlags, given)
    if not (flags.prune or flags.quantize):
        raise UsageError("name what to do: --prune, --quantize or both, to which --distill and --gym add")
    for tool, kind in _TOOLS.items():
        own = {one.flags[0] for one in kind.options().values()}.difference(_SHARED).intersection(given)
        if own and tool not in given:
            raise UsageError(f"{min(own)} goes with {tool}")
    if flags.validation_data and not flags.return_to_float:
        raise UsageError("--validation-data goes with --return-to-float")
    return flags, Recipe(
        prune=_parsed(Pruning, given) if flags.prune else None,
        quantize=_quantization(given) if flags.quantize else None,
        distill=_parsed(Distillation, given) if flags.distill else None,
        return_to_float=flags.return_to_float,
        calibration_samples=flags.calibration_samples,
    )
