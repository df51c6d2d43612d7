"""Defines what a report says of a backend's outputs and layers."""

from pydantic import Field

from lockstep._schema.record import Record


class TensorSpec(Record):
    name: str
    shape: list[int]
    dtype: str


class Fingerprint(Record):
    shape: list[int]
    sha256: str
    # This says whether the rest describes the sorted values, as for --unordered.
    sorted: bool = False
    sample: str = ""
    # These are set only for large outputs.
    scales: str = ""
    rms: float = 0
    sketch: list[float] = []
    special_sha256: str = ""
    # This describes the output with zeros for a sequence's padding, if it has any.
    unpadded: "Fingerprint | None" = Field(default=None, exclude_if=lambda found: found is None)
    # On the set of large values, this is all that is compared.
    finite: bool | None = Field(default=None, exclude_if=lambda found: found is None)
    # A saturated output hides its scores, so those are described too, as float32, if they could be read.
    saturated: bool = Field(default=False, exclude_if=lambda found: not found)
    scores: "Fingerprint | None" = Field(default=None, exclude_if=lambda found: found is None)


class Noise(Record):
    """Says how far rounding alone moves one output on one input set."""

    output: str
    input_set: int
    runs: int
    # This is the typical distance between two noisy runs.
    rel_rms: float
    # Rounding explains an error up to this absolute RMS without any mask values, and up to the second with them.
    limit: float
    whole_limit: float
    # These are the largest and the smallest absolute change of a value.
    largest: float
    smallest: float
    # These are the shares of the values that change at all, and that turn into or out of NaN or an infinity.
    changed: float
    special: float
    # This gives, for each exponent e, the share of the values that change by 2 ** e times their scale or more.
    shares: dict[int, float]
    # The number of values differs between the runs by up to this.
    size_range: int = 0


class Output(TensorSpec):
    rms: float | None = None
    rel_rms: float | None = None
    max_abs: float | None = None
    cosine: float | None = None
    tolerance: float | None = None
    tolerance_reason: str | None = None
    difference: str | None = None
    note: str | None = None
    # This is the rel_rms that rounding alone causes, where it was measured.
    noise: float | None = None
    sha256: str | None = None
    random: bool = False
    # This says why agreeing on it is no evidence, as in "all NaN".
    untelling: str | None = None
    # This says whether it holds indices from ArgMax, ArgMin or TopK.
    ranking: bool = False
    # This tolerance applies between two runs of this backend.
    own_tolerance: float | None = None
    # This says whether that is the user's, and so has the last word.
    tolerance_given: bool = False
    # This says whether it comes from float arithmetic, in which case even integers may differ.
    inexact: bool = False
    # There is one for each input set.
    fingerprints: list[Fingerprint] = []


class Accuracy(Record):
    """Holds a backend's accuracy, as shares from 0 to 1."""

    samples: int
    top1: float | None = None
    top5: float | None = None
    # This is what the user's function gave, in its own unit.
    metric: float | None = None
    # This is how often its top-1 equals the first backend's.
    agreement: float | None = None


class LayerFault(Record):
    """Describes a layer whose result is off by more than rounding, on the inputs that the engine itself gave it."""

    # The layer ends in this tensor.
    tensor: str
    # This is the node at fault, or the main one of `nodes` if the fault was not narrowed down to one.
    node: str
    op_type: str
    nodes: int
    input_set: int
    # The inputs of the model's norms were scaled by this.
    gain: float = 1
    rel_rms: float
    # This is the error divided by the most that rounding explains.
    excess: float
    worst: str = ""


class LayerLoss(Record):
    """Says how far one layer in a lower precision is from the same layer of the reference, on the same inputs."""

    node: str
    op_type: str
    rel_rms: float


class LayerCheck(Record):
    layers: int = 0
    checked: int = 0
    # The backend runs the model in its own format, so it was given the ONNX export for this check.
    of_export: bool = False
    # This says why some or all were not checked.
    skipped: str | None = None
    # These are of the layer that is the farthest off for its limit. The first is its error divided by that limit.
    excess: float = 0
    rel_rms: float = 0
    faults: list[LayerFault] = []


class Loss(Record):
    """Says how much a lower precision changes the results."""

    # This names the precision of this backend, and the second that of the one which it was compared with.
    precision: str
    against: str
    # This is the error of the output that is the farthest off, over the usual input sets.
    rel_rms: float | None = None
    # These lose the most.
    layers: list[LayerLoss] = []


class Pair(Record):
    # The first is the one that errors are relative to.
    labels: tuple[str, str]
    agrees: bool | None
    rel_rms: float | None = None
    differences: list[str] = []
