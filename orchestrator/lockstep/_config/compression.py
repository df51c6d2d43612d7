"""Describes what the compression tools are to do. Flags and TorchWrapper's configs both become a recipe."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lockstep._base.errors import UsageError
from lockstep._config.options import Parser, Spec, option
from lockstep._config.values import PATH, SWITCH, TEXT, amount, as_list, by_name, one_of, parse_amount, several, whole

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


@dataclass(frozen=True)
class Budget:
    # This is macs or size.
    of: str
    amount: float
    is_share: bool


def _budget(given: object) -> Budget:
    found = re.fullmatch(r"(macs|size)=([0-9]*\.?[0-9]+)(%|[kmg]?b?)", str(given).lower().replace(" ", ""))
    if found and (number := float(found[2])):
        if found[3] == "%" and number < 100:
            return Budget(found[1], number / 100, is_share=True)
        if found[3] != "%":
            return Budget(found[1], number * _UNITS[found[3].removesuffix("b")], is_share=not found[3] and number < 1)
    raise ValueError(f"{given}: write it as macs=50%, macs=300M, size=25% or size=4MB, above 0 and below 100%")


def _percentile(given: object) -> float:
    if not 50 < (number := parse_amount(given, zero_allowed=True)) <= 100:
        raise ValueError(f"{given}: give a number above 50, up to 100")
    return number


def _layers(given: object) -> tuple[int | str, ...]:
    parts = [part.strip() for text in as_list(given) for part in str(text).split(",")]
    return tuple(int(part) if re.fullmatch("-?[0-9]+", part) else part for part in parts if part not in ("", "none"))


def _optimizer_setting(given: Any) -> Any:
    text = given if isinstance(given, str) else json.dumps(given)
    try:
        return float(text) if re.fullmatch(r"[0-9.e+-]+", text) else json.loads(text.lower())
    except ValueError:
        raise ValueError(f"give a number, true, false or a list such as [0.9,0.99], not {text}") from None


_BUDGET = Parser(lambda given, _: _budget(given))
_PERCENTILE = Parser(lambda given, _: _percentile(given), float)
_LAYERS = Parser(lambda given, _: _layers(given), list[str])
_BUDGET_HELP = "What to keep: macs=50% (pruning's default), macs=300M, or size=25% or size=4MB of float weights."
_GYM_HELP = "Search each layer's density and scale."
_tools, _data, _quantizing, _distilling, _gates = (
    functools.partial(option, panel=panel) for panel in ("Tools", "Data", "Quantizing", "Distilling", "Gates")
)


@dataclass(frozen=True)
class Pruning(Spec):
    budget: Budget = _tools(Budget("macs", 0.5, is_share=True), _BUDGET, _BUDGET_HELP, "KIND=AMOUNT")
    channel_multiple: int | None = _tools(
        None, whole(1), "Pruned widths are multiples of N. Default: 16 from 64 channels on, and 8 from 32.", "N"
    )
    gym: bool = _tools(False, SWITCH, _GYM_HELP)


@dataclass(frozen=True)
class Quantization(Spec):
    calibration: str = _quantizing(
        "percentile",
        one_of("max", "percentile", "kl_divergence", "global_scale"),
        "How activation ranges are found: max, percentile (the default), kl_divergence or global_scale.",
        "METHOD",
    )
    percentile: float = _quantizing(99.999, _PERCENTILE, "Default: 99.999.", "X")
    global_scale: float = _quantizing(
        8.0, amount(zero_allowed=False), "global_scale needs no data, and sets every range to ±X. Default: 8.", "X"
    )
    weight_scale: str = _quantizing(
        "per_channel",
        one_of("per_channel", "per_tensor", "power2"),
        "per_channel (the default), per_tensor, or power2 for a power of two in each channel.",
        "KIND",
    )
    # With 8, two products can overflow the 16 bits in which a CPU without VNNI adds them.
    weight_bits: int = _quantizing(
        7, whole(2, 8), "2 to 8. Default: 7, since with 8 ONNX Runtime can saturate on x86 without VNNI.", "N"
    )
    activation_bits: int = _quantizing(8, whole(2, 8), "2 to 8. Default: 8.", "N")
    skip_conv: tuple[int | str, ...] = _quantizing(
        (0,), _LAYERS, "Convolutions to leave in float, as in 0,-1,blocks.3.*, or none. Default: 0.", "NAME|INDEX,..."
    )
    skip_dense: tuple[int | str, ...] = _quantizing((), _LAYERS, "Likewise, for dense layers.", "NAME|INDEX,...")
    dynamic: bool = _quantizing(
        False,
        SWITCH,
        "Only dense layers, with ranges found on each call (DynamicQuantizeLinear, MatMulInteger). Suits transformers.",
    )
    attention: bool = _quantizing(False, SWITCH, "Also both operands of the two products around each softmax.")
    budget: Budget | None = _tools(None, _BUDGET, _BUDGET_HELP, "KIND=AMOUNT")
    gym: bool = _tools(False, SWITCH, _GYM_HELP)


@dataclass(frozen=True)
class Distillation(Spec):
    epochs: int = _distilling(2, whole(1), "After each tool. Default: 2.", "N")
    batch_size: int = _distilling(32, whole(1), "Default: 32.", "N", flags=("--train-batch-size",))
    optimizer: str = _distilling(
        "adam", one_of("adam", "adamw", "sgd", "rmsprop"), "adam (the default), adamw, sgd or rmsprop.", "NAME"
    )
    opt_config: Mapping[str, Any] = _distilling(
        {}, by_name(_optimizer_setting, "lr=1e-3"), "Any argument of the optimizer.", "lr=1e-3"
    )


@dataclass(frozen=True)
class CompressFlags(Spec):
    """Holds the options of `compress` that belong to no one tool. Three take the place of those that `run` has."""

    backends: tuple[str, ...] = option(
        ("onnxruntime",),
        several(TEXT),
        "What to compile for. It may be repeated. Default: onnxruntime.",
        "BACKEND",
        flags=("--backend", "-b"),
    )
    export: Path | None = option(None, PATH, "On exit code 0, a copy of the export: a folder, .tar.gz or .zip.", "PATH")
    prune: bool = _tools(False, SWITCH, "Cut channels out.")
    quantize: bool = _tools(False, SWITCH, "To int8, as a QDQ ONNX file.")
    distill: bool = _tools(False, SWITCH, "After each of those, learn from the original.")
    calibration_data: tuple[Path, ...] = _data(
        (), several(PATH), "Default: --train-data, or else part of --test-data.", "PATH"
    )
    calibration_samples: int = _data(64, whole(1), "Drawn from it at random. Default: 64.", "N")
    train_data: tuple[Path, ...] = _data((), several(PATH), "For --distill. It needs no labels.", "PATH")
    test_data: tuple[Path, ...] = _data((), several(PATH), "What stages are measured on, with --labels.", "PATH")
    validation_data: tuple[Path, ...] = _data(
        (), several(PATH), "For --return-to-float. Default: a third of --test-data.", "PATH"
    )
    return_to_float: bool = _quantizing(False, SWITCH, "The most sensitive layers, until --max-drop is met.")
    max_drop: str | None = _gates(
        None, TEXT, "Exit 1 if top-1 is lower than the baseline's by more. Default: 5.", "POINTS"
    )
    max_error: float | None = _gates(
        None, amount(zero_allowed=True), "Exit 1 above this rel_rms against the baseline. It needs no labels.", "X"
    )
    min_speedup: float | None = _gates(
        None,
        amount(zero_allowed=False),
        "Exit 1 if the speed-up over the baseline on the same backend is clearly less, and 3 if that is unclear.",
        "X",
    )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    prune: Pruning | None = None
    quantize: Quantization | None = None
    distill: Distillation | None = None
    return_to_float: bool = False
    calibration_samples: int

    def as_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(asdict(self))))

    @property
    def needs_samples(self) -> bool:
        """Says whether a tool calibrates or searches on samples."""
        calibrates = self.quantize and not self.quantize.dynamic and self.quantize.calibration != "global_scale"
        return bool(calibrates) or any(tool and tool.gym for tool in (self.prune, self.quantize))

    def __post_init__(self) -> None:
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
