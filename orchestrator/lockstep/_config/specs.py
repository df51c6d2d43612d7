"""Describes a case as the user asks for it, and the settings of a whole run.

A field that is declared with `option` is a flag, a key of a suite file and an argument of the Python functions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep._base.errors import UsageError
from lockstep._base.text_files import check_encoding
from lockstep._config.case_names import case_name
from lockstep._config.distributions import Distribution, parse_distributions
from lockstep._config.options import FLAGS, Option, Origin, Parser, Spec, option, part
from lockstep._config.preprocessing import IMAGE_SUFFIXES, Preprocessing
from lockstep._config.scenarios import LATENCY, SCENARIO_NAMES, GenerationSpec, LoadSpec
from lockstep._config.values import (
    CODE,
    DATA,
    PATH,
    SWITCH,
    TEXT,
    TOLERANCES,
    SizeRange,
    amount,
    as_list,
    by_name,
    matching,
    one_of,
    parse_shape,
    parse_size,
    several,
    whole,
)  # fmt: skip
from lockstep._engines.backends import Backend, parse_backends

if TYPE_CHECKING:
    from lockstep_proto._tensors import Array

_BACKENDS = Parser(lambda texts, origin: parse_backends(map(str, as_list(texts)), origin.folder or Path()), list[str])
_DISTRIBUTIONS = Parser(lambda texts, _: parse_distributions(map(str, as_list(texts))), list[str])
_NUMBER = matching(r"\s*[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]+)?\s*%?\s*", "a number")


@dataclass(frozen=True)
class ModelSpec(Spec):
    """Says which model runs."""

    # This is a path, file.py:factory, mm:CONFIG.py, hf:OWNER/NAME or ops:NAME.
    source: str = ""
    weights: Path | None = option(
        None, PATH, "A .pth or .safetensors file, for file.py:factory or mm:CONFIG.py.", "FILE"
    )
    output_names: tuple[str, ...] = option(
        (), several(TEXT), "Only this output, or inner tensor.", "NAME", flags=("--output-name",)
    )
    # Each of these is KEY=VALUE, and changes an OpenMMLab config.
    config_overrides: tuple[str, ...] = ()
    # A PyTorch model is exported with a symbolic batch, where its code allows.
    any_batch: bool = False
    # A backend that refuses the ONNX file is offered a normalised one.
    rewrites: bool = True


@dataclass(frozen=True)
class ShapeRequest(Spec):
    """Holds the sizes that the user has fixed."""

    shapes: Mapping[str, Sequence[int]] = option(
        {}, by_name(parse_shape, "input_ids=1x128"), "An input's shape.", "NAME=1x128", flags=("--shape",), adds=True
    )
    dims: Mapping[str, int | SizeRange] = option(
        {},
        by_name(parse_size, "length=128"),
        "A symbolic size, a range of sizes to time, or a size of ops:NAME.",
        "NAME=N|A..B",
        flags=("--dim",),
        adds=True,
    )
    batch_size: int | None = option(None, whole(1), "The symbolic batch dimension's size.", "N")
    # Lockstep found these by trial, in place of default sizes that the model does not accept.
    guesses: Mapping[str, int] = field(default_factory=dict)

    @property
    def ranges(self) -> dict[str, SizeRange]:
        return {name: size for name, size in self.dims.items() if isinstance(size, SizeRange)}

    @property
    def sizes(self) -> dict[str, int]:
        """Returns `dims`, for a use that takes no range."""
        for name, sizes in self.ranges.items():
            raise UsageError(f"--dim {name}={sizes}: give one size, since this model, data or command takes no range")
        return {name: size for name, size in self.dims.items() if isinstance(size, int)}


@dataclass(frozen=True)
class InputSpec(Spec):
    """Says where the inputs come from, and how they are fitted to the model."""

    sources: "tuple[Path | Mapping[str, Array], ...]" = option(
        (), several(DATA), "Tensors, images, audio or text. Default: generated sets.", "PATH", key="inputs"
    )
    shape: ShapeRequest = part(ShapeRequest, "Inputs")
    distributions: Mapping[str, Distribution] = option(
        {}, _DISTRIBUTIONS, "A generated input's distribution.", "NAME:normal(0,2)", key="rng", adds=True
    )
    seed: int = option(0, whole(0), "For generated inputs. Default: 0.", "N")
    thorough: bool = option(False, SWITCH, "Check more sizes and more input sets.")
    tokenizer: Path | None = option(None, PATH, "Default: the one beside the model.", "PATH")
    encoding: str | None = option(None, TEXT, "Of text, labels and classes. Default: UTF-8.", "NAME")
    images: Preprocessing = part(Preprocessing, "Images")
    # This is the model's own preprocessing, where it comes from an OpenMMLab config.
    config_images: Mapping[str, Any] | None = None
    image_suffixes: tuple[str, ...] = IMAGE_SUFFIXES
    # One set is drawn from NumPy's legacy uniform generator, in place of the usual sets.
    draws_one_uniform_set: bool = False
    # The commands that stand in for other tools clear this, and run only the inputs that those tools do.
    has_extra_sets: bool = True
    # The outputs are compared with nothing, now or later, so no set is generated just to be checked.
    is_only_timed: bool = False
    # Lockstep found by trial that the model accepts these integer inputs if they hold this one value.
    fills: Mapping[str, int] = field(default_factory=dict)
    # Texts, recordings and images are not brought to one size, where the model leaves theirs open.
    keeps_sizes: bool = False
    # A text or a recording is then padded or cut only to lie within these.
    length_limits: SizeRange | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding or "utf-8")


@dataclass(frozen=True)
class CheckSpec(Spec):
    """Says what the outputs are checked against, and how closely."""

    expected: "Path | Mapping[str, Array] | None" = option(None, DATA, "Outputs, as the reference.", "FILE")
    # These are keyed by output, and under None for all other outputs.
    tolerances: Mapping[str | None, float] = option(
        {}, TOLERANCES, "The largest rel_rms that agrees.", "[OUTPUT=]X", key="tolerance", adds=True
    )
    unordered: tuple[str, ...] = option((), several(TEXT), "Accept its rows in any order.", "OUTPUT", adds=True)
    strict: bool = option(False, SWITCH, "Exit 1 on any warning.")
    quick: bool = option(False, SWITCH, "Check the final outputs alone, and no layer.")
    labels: Path | None = option(None, PATH, "Class folders, a list, .npz, .npy or IDX.", "PATH")
    classes: Path | None = option(None, PATH, "Class names in the model's order, or numbered.", "FILE")
    metric: str | None = option(None, CODE, "In place of top-1.", "FILE.py:FUNCTION")
    min_accuracy: str | None = option(None, _NUMBER, "Exit 1 below this top-1: 76% or 0.76.", "X")
    max_drop: str | None = option(None, _NUMBER, "Exit 1 if top-1 is below the first backend's by more.", "POINTS")
    # This is the limit of `compress` on the error against the baseline.
    max_error: float | None = None
    # The report says how often each backend's top-1 on whole input sets is the first backend's.
    compares_top1: bool = True
    # The rounding noise is measured for a later `compare`, even where this run does not need it.
    records_noise: bool = True
    # Outputs that prove nothing leave the case undecided. One layer of a model may well give such outputs.
    needs_evidence: bool = True

    def __post_init__(self) -> None:
        for name in ("min_accuracy", "max_drop"):
            value = self.limit(name)
            if value is not None and not (math.isfinite(value) if self.metric else 0 <= value <= 1):
                raise UsageError(f"--{name.replace('_', '-')} {getattr(self, name)}: give a number from 0 to 100")

    def limit(self, gate: str) -> float | None:
        """Returns a gate's limit as a share, or in the metric's unit. Nobody asks for under 1%, so 0.76 is 76%."""
        if (text := getattr(self, gate)) is None:
            return None
        value = float(text.strip().removesuffix("%"))
        return value / 100 if "%" in text or (not self.metric and (gate == "max_drop" or value > 1)) else value

    @property
    def has_gates(self) -> bool:
        return self.min_accuracy is not None or self.max_drop is not None

    @property
    def needs_labels(self) -> bool:
        return bool(self.labels or self.metric) or self.has_gates


@dataclass(frozen=True)
class TimingSpec(Spec):
    """Says where and for how long the backends are timed."""

    warmup: int | None = option(None, whole(0), "Calls before timing. Default: until steady.", "N")
    iterations: int | None = option(None, whole(1), "Timed calls. Default: until within 2%.", "N")
    max_time_s: float = option(
        15.0, amount(zero_allowed=False), "Timing for each case. Default: 15.", "SECONDS", key="max_time"
    )
    threads: int | None = option(None, whole(1, 4096), "For every backend. Default: one a core.", "N")
    device: str = option(
        "cpu", matching(r"cpu|cuda(:[0-9]+)?", "cpu, cuda or cuda:N"), "cpu (the default), cuda or cuda:N.", "DEVICE"
    )
    max_slowdown: float | None = option(
        None, amount(zero_allowed=True), "Exit 1 if a backend is slower than the first by more.", "PERCENT"
    )
    max_memory_rise: float | None = option(
        None, amount(zero_allowed=True), "Exit 1 if a backend's peak memory is higher by more.", "PERCENT"
    )
    max_load_rise: float | None = option(
        None, amount(zero_allowed=True), "Exit 1 if its cold compile and first call take longer by more.", "PERCENT"
    )
    # This cost, "memory" or "load", is measured until it is clear whether the backends differ in it.
    compared_cost: str = ""
    # This gives, by label, the backend from an earlier report that a backend is gated against in place of the first.
    baselines: Mapping[str, str] = field(default_factory=dict)
    # The whole run gates this many ratios, and allows for that.
    comparisons: int = 1
    scenario: str = option(LATENCY, one_of(*SCENARIO_NAMES), f"What to measure. Default: {LATENCY}.", command="suite")
    # Each call is also timed with the copying of its inputs and outputs.
    with_copies: bool = False

    @property
    def gates(self) -> dict[str, float]:
        """Returns the limits that are set, by their flags."""
        limits = {"slowdown": self.max_slowdown, "memory-rise": self.max_memory_rise, "load-rise": self.max_load_rise}
        return {f"--max-{name}": percent for name, percent in limits.items() if percent is not None}

    def gated_pairs(self, labels: Sequence[str]) -> list[tuple[str, str]]:
        """Returns each label that the gates apply to, with the label that it is compared with."""
        return [*self.baselines.items()] or [(label, labels[0]) for label in labels[1:]]


@dataclass(frozen=True)
class CaseSpec(Spec):
    """Describes one model on some backends."""

    name: str = ""
    # If none is named, the default engines run, and may refuse the model without failing the run.
    backends: tuple[Backend, ...] = option(
        (),
        _BACKENDS,
        "Such as tvm:stock. The first is the reference. Default: all five.",
        "BACKEND",
        flags=("--backend", "-b"),
    )
    model: ModelSpec = part(ModelSpec, "Model")
    inputs: InputSpec = part(InputSpec, "Inputs")
    check: CheckSpec = part(CheckSpec, "Checks and accuracy")
    timing: TimingSpec = part(TimingSpec, "Timing")
    load: LoadSpec = part(LoadSpec, "Throughput")
    generation: GenerationSpec = part(GenerationSpec, "Generation")

    @staticmethod
    def of(model: str | Path, **fields: Any) -> "CaseSpec":
        """Returns the case of a model, named after it, with any other fields of its parts."""
        return CaseSpec(case_name(str(model))).updated(source=str(model), **fields)

    def __post_init__(self) -> None:
        if self.check.max_drop is not None and len(self.backends) == 1:
            raise UsageError("--max-drop compares with the first backend: name at least two with -b")

    def given_options(self) -> dict[str, Option]:
        """Returns the options whose value is not the default, keyed by the name of their field."""
        values, defaults = self.values(), CaseSpec().values()
        return {name: one for name, one in self.options().items() if values[name] != defaults[name]}


@dataclass(frozen=True)
class RunSettings(Spec):
    """Holds what applies to all cases of a run."""

    launcher: str | None = option(None, one_of("docker", "local"), "Default: docker where it answers, and else local.")
    timeout_s: float = option(
        900.0, amount(zero_allowed=False), "For any one step of a backend. Default: 900.", "SECONDS", key="timeout"
    )
    out: Path | None = option(None, PATH, "Default: a new folder in lockstep-results/.", "DIR")
    against: Path | None = option(
        None, PATH, "Set this report's backends up again, and gate today's against them.", "REPORT", command="run"
    )
    save_outputs: bool = option(False, SWITCH, "Save each backend's outputs as an .npz file.")
    profile: bool = option(False, SWITCH, "Also give the time per operator.")
    export: Path | None = option(None, PATH, "Save what each backend timed, with a script that runs it.", "DIR")
    export_inputs: bool = option(False, SWITCH, "Put your own first inputs into an export. Default: generated ones.")


@dataclass(frozen=True)
class Request:
    """Holds the options of one command or call, before they are applied to its cases."""

    given: Mapping[str, Any]
    origin: Origin = FLAGS

    @property
    def settings(self) -> RunSettings:
        return RunSettings().with_options({key: self.given.get(key) for key in _RUN_KEYS}, self.origin)

    def applied_to(self, spec: CaseSpec) -> CaseSpec:
        return spec.with_options({key: x for key, x in self.given.items() if key not in _RUN_KEYS}, self.origin)

    def with_options(self, **given: Any) -> "Request":
        return Request({**self.given, **given}, self.origin)


_RUN_KEYS = [one.key for one in RunSettings.options().values()]
