"""A case as the user asks for it."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lockstep._base.errors import UsageError
from lockstep._base.text_files import check_encoding
from lockstep._config.distributions import Distribution
from lockstep._config.preprocessing import IMAGE_SUFFIXES, Preprocessing
from lockstep._engines.backends import Backend
from lockstep._onnx.shapes import ShapeRequest, parse_shape
from lockstep_proto._tensors import Array


def check_device(device: str) -> None:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise UsageError(f"--device is cpu, cuda or cuda:N, not {device!r}")


def _numbers(name: str, given: object) -> tuple[float, ...]:
    parts = given if isinstance(given, list | tuple) else re.split(r"[,; ]+", str(given).strip("[]() "))
    with contextlib.suppress(ValueError):
        values = tuple(map(float, parts))
        if values and all(math.isfinite(x) and (x > 0 or name == "mean") for x in values):
            return values
    raise UsageError(f"--{name} {given}: give {'numbers' if name == 'mean' else 'numbers above 0'}, as in 0.5,0.5,0.5")


def parse_preprocessing(given: Mapping[str, object], base: Preprocessing) -> Preprocessing:
    """From flags, a suite's keys or the arguments of a call. What is None stays as in `base`."""
    changes: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in ("resize", "crop"):
            sizes = parse_shape("x".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
            if len(sizes) > 2:
                raise UsageError(f"--{name} {value}: give one size, or HxW")
            changes[name] = sizes if name == "resize" else (sizes[0], sizes[-1])
        elif name == "channel_order":
            if value not in ("rgb", "bgr"):
                raise UsageError(f"--channel-order is rgb or bgr, not {value!r}")
            changes[name] = value
        else:
            changes[name] = _numbers(name, value)[0] if name == "white" else _numbers(name, value)
    return replace(base, **changes)


def parse_gates(min_accuracy: str | float | None, max_drop: str | float | None, *, has_metric: bool) -> dict[str, Any]:
    """As shares, or in the metric's own unit. Nobody asks for under 1% of top-1, so 0.76 is 76%."""
    gates = {}
    for name, given in (("min_accuracy", min_accuracy), ("max_drop", max_drop)):
        if given is None:
            continue
        text, flag = str(given).strip(), f"--{name.replace('_', '-')} {given}"
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            raise UsageError(f"{flag}: give a number") from None
        is_percent = text.endswith("%") or (not has_metric and (name == "max_drop" or value > 1))
        gates[name] = value / 100 if is_percent else value
        if not (math.isfinite(value) if has_metric else 0 <= gates[name] <= 1):
            raise UsageError(f"{flag}: give a number from 0 to 100")
    return gates


@dataclass(frozen=True)
class CaseSpec:
    name: str
    model: str
    # Empty for the default four, which may then be unsupported or unavailable without failing the run.
    backends: tuple[Backend, ...] = ()
    shape: ShapeRequest = field(default_factory=ShapeRequest)
    weights: Path | None = None
    output_names: tuple[str, ...] = ()
    # Whether a PyTorch model is exported with a symbolic batch, where its code allows.
    any_batch: bool = False

    # Paths, or arrays by name.
    inputs: tuple[Path | Mapping[str, Array], ...] = ()
    expected: Path | Mapping[str, Array] | None = None
    distributions: Mapping[str, Distribution] = field(default_factory=dict)
    images: Preprocessing = field(default_factory=Preprocessing)
    image_suffixes: tuple[str, ...] = IMAGE_SUFFIXES
    tokenizer: Path | None = None
    # Of text, labels and classes. By default it is detected.
    encoding: str | None = None
    seed: int = 0

    labels: Path | None = None
    classes: Path | None = None
    metric: str | None = None
    # As shares, or in the metric's own unit.
    min_accuracy: float | None = None
    max_drop: float | None = None
    # By output, and under None for the rest.
    tolerances: Mapping[str | None, float] = field(default_factory=dict)
    unordered: tuple[str, ...] = ()

    threads: int | None = None
    device: str = "cpu"
    warmup: int | None = None
    iterations: int | None = None
    max_time_s: float = 15.0
    # The tool whose inputs and calls it copies. MegEngine's draws one uniform set, and times the copies too.
    # MMDeploy's gives each call new images, and reads no more of them than that.
    habits: Literal["megengine", "mmdeploy"] | None = None

    def __post_init__(self) -> None:
        check_device(self.device)
        check_encoding(self.encoding or "utf-8")
        if self.max_drop is not None and len(self.backends) == 1:
            raise UsageError("--max-drop compares with the first backend: name at least two with -b")

    @property
    def needs_labels(self) -> bool:
        return bool(self.labels or self.metric) or self.min_accuracy is not None or self.max_drop is not None
