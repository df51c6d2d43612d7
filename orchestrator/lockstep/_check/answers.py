"""Defines what goes into the comparison of two backends' outputs, and what comes out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from lockstep._check.compare import Comparison
from lockstep._check.loss import Lost
from lockstep._check.noise_source import NoisyRuns, no_runs
from lockstep._check.rule import Ruling
from lockstep._check.ties import Replay
from lockstep._onnx.model import Model
from lockstep_proto._tensors import Array, Tensors


@dataclass(frozen=True)
class Answer:
    """Holds one run's outputs."""

    input_set: int
    outputs: Mapping[str, Array]
    is_under_load: bool = False
    # The backend's export gave these, in a fresh process.
    is_exported: bool = False


@dataclass(frozen=True)
class OutputVerdict:
    ruling: Ruling
    tolerance: float
    tolerance_reason: str
    input_set: int = 0
    # This names the saturated operator that hides its scores, if the output comes from one.
    saturated: str | None = None
    # This says why the lack of a difference is no evidence.
    untelling: str | None = None
    # This is the noise that explains a difference, if a bug could hide in it too.
    large_noise: float | None = None
    # These are the reference's answer and the backend's, of the several that each may have given.
    answers: Sequence[Answer] = ()
    # It was compared on these input sets.
    compared: Collection[int] = ()
    # Between two precisions, this is the loss over all usual input sets.
    loss: Lost | None = None
    # The difference is more than rounding, so only the loss was measured.
    is_only_measured: bool = False

    @property
    def comparison(self) -> Comparison:
        return self.ruling.comparison


# A probe gives an inner tensor's values for an input set, from the backend with that label or else from any.
Probe = Callable[[str, int, str | None], Array | None]


@dataclass(frozen=True)
class ExtraRuns:
    """Holds the ways of running a model again, for what its outputs alone do not show."""

    probe: Probe = lambda *_: None
    noisy: NoisyRuns = no_runs
    # This says whether the backend with that label gives the same output every time, on an input set.
    repeats: Callable[[str, str, int], bool] = lambda *_: False
    # This replays the picks of the backend with that label on an input set, if they are ties within a tolerance.
    replay: Callable[[str, int, float], Replay | None] = lambda *_: None
    # This runs a model on the plain engine.
    plain: Callable[[Model, Tensors], Tensors | None] = lambda *_: None


@dataclass(frozen=True)
class Subject:
    """Names one output of two backends on one input set, and says how closely they must agree."""

    name: str
    label: str
    reference: str
    tolerance: float
    # This is "given" for the user's tolerance, and else the precision that it is for.
    tolerance_reason: str
    # This is the coarsest arithmetic on either side, or "exact".
    precision: str
    # One side computes more coarsely than the other.
    is_lossy: bool
    # More than rounding lies between the two.
    is_only_measured: bool
    input_set: int = 0
    is_under_load: bool = False
    is_exported: bool = False
