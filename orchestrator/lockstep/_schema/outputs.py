"""Defines what a report says of a backend's outputs and layers."""

from pydantic import Field

from lockstep._schema.record import Record


class TensorSpec(Record):
    name: str
    shape: list[int]
    dtype: str


class Fingerprint(Record):
    """Describes one output on one input set, so that two reports can be compared without the outputs themselves.

    Arrays are little-endian bytes in base64. mix(i) is the i-th output, from 0, of SplitMix64 with the seed 0.
    Only an output of more than 1,024 elements has `scales`, `rms`, `sketch` and `special_sha256`.
    """

    shape: list[int]
    sha256: str = Field(description="A hash of the output's bytes.")
    sorted: bool = Field(
        default=False,
        description="Whether each column was sorted before the hash and the other fields were computed, as for "
        "--unordered.",
    )
    sample: str = Field(
        default="",
        description="All elements if there are at most 1,024, and otherwise the 512 at the positions mix(0..511) mod "
        "size.",
    )
    scales: str = Field(default="", description="Each sampled element's channel scale, as a float32 fraction of `rms`.")
    rms: float = Field(default=0, description="The output's RMS.")
    sketch: list[float] = Field(
        default=[],
        description="32 sums. Element i is added to sum number mix(i) mod 32, and is negated first if mix(i) mod 64 "
        "is 32 or more.",
    )
    special_sha256: str = Field(
        default="",
        description="A hash of the positions of NaN, infinite and huge values, which count as 0 in the sums and the "
        "RMS.",
    )
    unpadded: "Fingerprint | None" = Field(
        default=None,
        exclude_if=lambda found: found is None,
        description="A second fingerprint with zeros for a sequence's padding, if the output has any.",
    )
    finite: bool | None = Field(
        default=None,
        exclude_if=lambda found: found is None,
        description="On the set of large values, whether the output is finite. It then has only a shape and a hash "
        "besides.",
    )
    saturated: bool = Field(
        default=False,
        exclude_if=lambda found: not found,
        description="Whether the output is saturated, and so hides the scores behind it.",
    )
    scores: "Fingerprint | None" = Field(
        default=None,
        exclude_if=lambda found: found is None,
        description="A fingerprint of those scores as float32, if they could be read.",
    )


class Noise(Record):
    """Says how far rounding alone moves one output on one input set."""

    output: str = Field(description="The output's name.")
    input_set: int
    runs: int = Field(description="The number of noisy runs.")
    rel_rms: float = Field(description="The typical distance between two noisy runs.")
    limit: float = Field(description="Rounding explains an error up to this absolute RMS, without any mask values.")
    whole_limit: float = Field(description="The same with the mask values.")
    largest: float = Field(description="The largest absolute change of a value.")
    smallest: float = Field(description="The smallest absolute change of a value.")
    changed: float = Field(description="The share of the values that change at all.")
    special: float = Field(description="The share of the values that turn into or out of NaN or an infinity.")
    shares: dict[int, float] = Field(
        description="For each exponent e, the share of the values that change by 2 ** e times their scale or more."
    )
    size_range: int = Field(default=0, description="The most by which the number of values differs between the runs.")


class Output(TensorSpec):
    rms: float | None = Field(default=None, description="The root mean square of its values.")
    rel_rms: float | None = Field(default=None, description="rms(output − reference) ÷ rms(reference).")
    max_abs: float | None = Field(default=None, description="The largest absolute error.")
    cosine: float | None = Field(default=None, description="Its cosine similarity with the reference.")
    tolerance: float | None = Field(default=None, description="The tolerance that applied.")
    tolerance_reason: str | None = Field(default=None, description="Why that tolerance applied.")
    difference: str | None = Field(default=None, description="How it differs, if it does.")
    note: str | None = Field(
        default=None, description="A remark on the comparison, such as why a difference is no mismatch."
    )
    noise: float | None = Field(
        default=None, description="The rel_rms that rounding alone causes, where it was measured."
    )
    sha256: str | None = Field(default=None, description="A hash of its bytes.")
    random: bool = Field(default=False, description="Whether it depends on a random operator.")
    untelling: str | None = Field(default=None, description="Why agreeing on it proves nothing, as in `all NaN`.")
    ranking: bool = Field(default=False, description="Whether it holds indices from ArgMax, ArgMin or TopK.")
    own_tolerance: float | None = Field(default=None, description="The tolerance between two runs of this backend.")
    tolerance_given: bool = Field(default=False, description="Whether that is the user's, and so has the last word.")
    inexact: bool = Field(
        default=False, description="Whether it comes from float arithmetic, in which case even integers may differ."
    )
    fingerprints: list[Fingerprint] = Field(default=[], description="One for each input set.")


class Accuracy(Record):
    """Holds a backend's accuracy, as shares from 0 to 1."""

    samples: int = Field(description="The number of samples that were scored.")
    top1: float | None = Field(default=None, description="How often the label is its first choice.")
    top5: float | None = Field(default=None, description="How often the label is among its first five.")
    metric: float | None = Field(default=None, description="What the user's function gave, in its own unit.")
    agreement: float | None = Field(default=None, description="How often its top-1 equals the first backend's.")


class LayerFault(Record):
    """Describes a layer whose result is off by more than rounding, on the inputs that the engine itself gave it."""

    tensor: str = Field(description="The tensor in which the layer ends.")
    node: str = Field(
        description="The node at fault, or the layer's main node if the fault was not narrowed down to one."
    )
    op_type: str
    nodes: int = Field(description="The number of the layer's nodes.")
    input_set: int
    gain: float = Field(default=1, description="The factor by which the inputs of the model's norms were scaled.")
    rel_rms: float = Field(description="The layer's error.")
    excess: float = Field(description="The error ÷ the most that rounding explains.")
    worst: str = Field(default="", description="Where the error is worst.")


class LayerLoss(Record):
    """Says how far one layer in a lower precision is from the same layer of the reference, on the same inputs."""

    node: str = Field(description="The layer's main node.")
    op_type: str
    rel_rms: float = Field(description="The distance between the two layers.")


class LayerCheck(Record):
    layers: int = Field(default=0, description="The number of layers.")
    checked: int = Field(default=0, description="How many of them were checked.")
    of_export: bool = Field(
        default=False,
        description="Whether it was given the ONNX export for this check, since it runs the model in its own format.",
    )
    skipped: str | None = Field(default=None, description="Why some or all layers were not checked.")
    excess: float = Field(default=0, description="The worst layer's error ÷ its limit.")
    rel_rms: float = Field(default=0, description="The error of that layer.")
    faults: list[LayerFault] = Field(default=[], description="Up to 20 failing layers.")


class Loss(Record):
    """Says how much a lower precision changes the results."""

    precision: str = Field(description="This backend's precision.")
    against: str = Field(description="The precision that it was compared with.")
    rel_rms: float | None = Field(
        default=None, description="The error of the output that is the farthest off, over the usual input sets."
    )
    layers: list[LayerLoss] = Field(default=[], description="The layers that lose most.")


class Pair(Record):
    labels: tuple[str, str] = Field(description="The two backends. Errors are relative to the first.")
    agrees: bool | None = Field(description="Whether the two agree.")
    rel_rms: float | None = Field(default=None, description="The largest error of an output.")
    differences: list[str] = Field(default=[], description="The sentences that say how they differ.")
