"""Defines `report.json`, format 1.

Fields may be added; none may change its meaning. docs/reference/report.md describes them.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import GenerateJsonSchema

from lockstep._base.diagnostics import Diagnostic, Finding, Note, Severity, Undecided
from lockstep._base.errors import NO_RESULT, FailureCause, Status
from lockstep._schema.diagnosed import STORED, Diagnosed, stored
from lockstep._schema.verdicts import VERDICTS, CaseVerdict

FORMAT: Final = 1

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Record(BaseModel):
    # A later release's fields are kept. NaN is written as null.
    model_config = ConfigDict(
        extra="allow", defer_build=True, ser_json_inf_nan="null", allow_inf_nan=False, protected_namespaces=()
    )


class Host(_Record):
    cpu: str = ""
    architecture: str = ""
    kernel: str = ""
    cpuset: list[int] = []
    cores: int = 0
    cpu_quota: float = 0
    machine_id: str = ""


class TensorSpec(_Record):
    name: str
    shape: list[int]
    dtype: str


class Fingerprint(_Record):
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


class Noise(_Record):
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


class Call(_Record):
    # This includes copying the inputs in and the outputs out.
    duration_ms: float
    output_rms: list[float | None]


class Round(_Record):
    process: int
    calls_per_sample: int
    samples_ms: Annotated[list[_Positive], Field(min_length=1)]
    # There is one for each sample, and they come from load-and-run.
    calls: list[Call] = Field(default=[], exclude_if=lambda calls: not calls)
    # Under load, these are the times of the calls or requests. For generation, they are those to the first token.
    latencies_ms: list[float] = Field(default=[], exclude_if=lambda times: not times)
    # A rate that was searched for, or a time that the hypervisor distorted, is known only to within this half-width.
    # It is on a logarithmic scale.
    uncertainty: float = Field(default=0, exclude_if=lambda width: not width)
    # For a mix, the samples are this many whole passes, each in the order of the case's requests.
    passes: int = Field(default=0, exclude_if=lambda count: not count)


class MixSpec(_Record):
    """Describes timed requests that differ in size."""

    # These vary.
    dimensions: list[str]
    # There is one for each request. It is the product of the sizes that vary.
    sizes: list[int]
    # The requests are a sample if the data has more than these.
    total: int
    sha256: str


class ServedMix(_Record):
    # These are the sizes that it compiled for. It has none if it keeps the sizes symbolic.
    buckets: list[int] = []
    is_padded: bool = False
    # This is the mean time of each request.
    request_ms: list[float] = []
    # On average, a worker's first call on a size takes this much longer than the later ones.
    first_call_extra_ms: float | None = None


class Recompile(_Record):
    """Records a compile for an input set of another shape than the first."""

    input_set: int
    compile_s: float
    cached: bool


class Accuracy(_Record):
    """Holds a backend's accuracy, as shares from 0 to 1."""

    samples: int
    top1: float | None = None
    top5: float | None = None
    # This is what the user's function gave, in its own unit.
    metric: float | None = None
    # This is how often its top-1 equals the first backend's.
    agreement: float | None = None


class ImportedLog(_Record):
    latency_key: str
    blocks: list[str]
    # This is the summary as the log has it.
    summary_text: str
    summary: Any = None


class Latency(_Record):
    median: _Positive
    mean: float
    std: float
    min: float
    max: float
    p90: float | None = None
    p99: float | None = None


class Ratio(_Record):
    ratio: _Positive
    low: _Positive | None
    high: _Positive | None
    verdict: Literal["faster", "slower", "same", "unclear"]
    # This says whether the two ran on different machines.
    across_hosts: bool = False
    # This says whether the interval rests mostly on an assumed spread, and not on one that this run measured.
    assumed: bool = False


class OperatorTime(_Record):
    """Holds the time that an operator takes in one run of the model."""

    name: str
    kind: str
    calls: float
    ms: float


class _Served(_Record):
    instances: int
    # These are the threads of each instance.
    threads: int
    batch_size: int
    samples_per_s: float
    p50_ms: float
    p99_ms: float
    # This is the sum over the instances.
    peak_rss_mb: float


class SetUp(_Served):
    """Holds what the search measured for one way of dividing the CPUs, with a queue that is always full."""

    # No other set-up has both a higher rate and a lower median latency.
    on_frontier: bool = False
    # Under a limit, this is the rate that a simulation with its calls' times expects to meet it.
    predicted_per_s: float | None = None


class Throughput(_Served):
    """Holds the best set-up, as it was measured afresh. Its rate is 0 if no rate meets the limit."""

    max_latency_ms: float | None = None
    # Under a limit, the highest rate that meets it lies between samples_per_s and this.
    upper_per_s: float | None = None
    # The latencies come from this many requests, or from this many calls if there is no limit.
    requests: int
    late_requests: int = 0
    # The outputs of this many calls were looked at.
    checked_calls: int = 0
    set_ups: list[SetUp] = []


class Parting(_Record):
    """Says where a backend first prefers another token than the reference."""

    # These count from 0.
    step: int
    row: int
    # This is the distance between the two tokens' logits, on the reference.
    gap: float | None
    is_tie: bool


class Generation(_Record):
    first_token_ms: float
    # This counts the tokens after the first, in all rows of the batch.
    tokens_per_s: float
    # These are percentiles of the time of one step.
    token_ms: dict[str, float]
    # These are the backend's own new tokens for the first row, and their text.
    tokens: list[int]
    text: str = ""
    parting: Parting | None = None
    # This hashes the prompts. The hash of the inputs covers the reference's tokens too.
    prompt_sha256: str | None = None
    # At these steps, rounding could swap the two likeliest tokens of some row.
    tied_steps: list[int] = []
    first_token_vs_reference: Ratio | None = None
    # This is the least time in which a step's bytes can be read ÷ its median time.
    bandwidth_share: float | None = None


class LayerFault(_Record):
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


class LayerLoss(_Record):
    """Says how far one layer in a lower precision is from the same layer of the reference, on the same inputs."""

    node: str
    op_type: str
    rel_rms: float


class LayerCheck(_Record):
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


class Loss(_Record):
    """Says how much a lower precision changes the results."""

    # This names the precision of this backend, and the second that of the one which it was compared with.
    precision: str
    against: str
    # This is the error of the output that is the farthest off, over the usual input sets.
    rel_rms: float | None = None
    # These lose the most.
    layers: list[LayerLoss] = []


class Result(Diagnosed, _Record):
    label: str
    backend: str
    engine: str | None = None
    version: str | None = None
    options: dict[str, str] = {}
    # This names a user's own wheel or image.
    build: str | None = None
    # This hashes the code of an engine that its version does not name: Lockstep's own compiler, or a plug-in.
    code_sha256: str | None = None
    launcher: str | None = None
    host: Host | None = None
    status: Status
    message: str | None = None
    details: str | None = None
    cause: FailureCause | None = None
    notes: list[str] = []
    # This is how it refused the ONNX file as it was given, if it was then offered a normalised one.
    refusal: str | None = None
    # These say what Lockstep changed in the form that it accepted.
    rewrites: list[str] = []
    # It ran without these optimisations of its own, since they failed or gave wrong results. None means unknown.
    fallbacks: list[str] | None = None
    # This is the format in which it was given the model.
    format: str | None = None
    converter: str | None = None
    # This says where the schedules of its loops came from, for an engine that can be given some.
    schedules: str | None = None
    # This names the GPU or the remote device.
    device: str | None = None
    experimental: bool = False
    # This is None unless the model is in QDQ form.
    simulates_int8: bool | None = None
    model_sha256: str | None = None
    inputs_sha256: str | None = None
    threads: int | None = None
    cpuset: list[int] = []
    compile_s: float | None = None
    compile_cached: bool | None = None
    recompiles: list[Recompile] = []
    # These generated input sets were not checked on it, since the model or the engine does not accept them.
    skipped_sets: list[int] = []
    transfer_ms: float | None = None
    first_run_ms: float | None = None
    peak_rss_mb: float | None = None
    # This is the peak of each worker that was timed.
    worker_peaks_mb: list[float] = []
    # Each is the time to compile with no cache and to make the first call.
    cold_loads_s: list[float] = []
    # This is set if its memory grows steadily with the calls.
    leak_mb_per_call: float | None = None
    # These count the CPUs that other processes and the hypervisor took while it was timed.
    other_load: float | None = None
    stolen_load: float | None = None
    latency_ms: Latency | None = None
    gflops: float | None = None
    # These are the operations for each byte, of the model that this backend ran.
    intensity: float | None = None
    # This is the least time that the case's roofline allows ÷ the median time.
    roofline_share: float | None = None
    # It beat the roofline, so it does less work than was counted, and has no share.
    saves_arithmetic: bool = False
    vs_reference: Ratio | None = None
    # These compare the means and the 95th percentiles, where there are enough samples.
    mean_vs_reference: Ratio | None = None
    tail_vs_reference: Ratio | None = None
    # With --against, this labels the backend of the earlier report that it is gated against.
    baseline: str | None = None
    # It is such a backend itself.
    is_baseline: bool = False
    vs_baseline: Ratio | None = None
    # These compare it with its baseline, or else with the first backend. `slower` means more.
    memory_ratio: Ratio | None = None
    load_ratio: Ratio | None = None
    mix: ServedMix | None = None
    throughput: Throughput | None = None
    generation: Generation | None = None
    agrees: bool | None = None
    layer_check: LayerCheck | None = None
    loss: Loss | None = None
    accuracy: Accuracy | None = None
    log: ImportedLog | None = None
    outputs: list[Output] = []
    outputs_file: str | None = None
    export: str | None = None
    profile: list[OperatorTime] = []
    image_id: str | None = None
    packages: dict[str, str] = {}
    rounds: list[Round] = []

    @property
    def time_ms(self) -> float | None:
        """Returns the figure that its speed is judged by: the mean time of a mix's requests, or else the median."""
        if not self.latency_ms:
            return None
        return self.latency_ms.mean if self.mix and self.mix.request_ms else self.latency_ms.median

    @property
    def peaks_mb(self) -> list[float]:
        return self.worker_peaks_mb or [*filter(None, [self.peak_rss_mb])]

    @property
    def loads_s(self) -> list[float]:
        """Returns the cold loads that were timed, or else the first worker's load if no cache shortened it."""
        if self.cold_loads_s or self.compile_cached or self.compile_s is None or self.first_run_ms is None:
            return self.cold_loads_s
        return [self.compile_s + ((self.transfer_ms or 0) + self.first_run_ms) / 1000]

    def _list_for(self, diagnostic: Diagnostic) -> str | None:
        return super()._list_for(diagnostic) if diagnostic.output is None else None

    def _migrated(self) -> Iterator[Diagnostic]:
        yield from super()._migrated()
        for output in self.outputs:
            if output.note and output.rel_rms is not None:
                yield Diagnostic(STORED, "note", [self.label], output.name, text=output.note)


class Pair(_Record):
    # The first is the one that errors are relative to.
    labels: tuple[str, str]
    agrees: bool | None
    rel_rms: float | None = None
    differences: list[str] = []


class Bandwidth(_Record):
    """Says how fast data of one size is read again and again."""

    bytes: int
    gb_s: _Positive


class Roofline(_Record):
    """Holds the limits of the CPUs that ran a case."""

    threads: int
    # This is the peak for float32.
    gflops: _Positive
    # These go by rising size, and the last is that of the memory itself.
    bandwidths: Annotated[list[Bandwidth], Field(min_length=1)]


class Case(Diagnosed, _Record):
    sentence_lists: ClassVar[Mapping[Severity, str]] = {"finding": "findings", "warning": "warnings", "note": "notes"}

    name: str
    model: str = ""
    model_sha256: str | None = None
    # This is the commit that an hf: model came from.
    model_commit: str | None = None
    # A round's samples are times for each call, or else for each sample under load, or for each step of a generation.
    scenario: str = "latency"
    reference: str | None = None
    verdict: CaseVerdict = "incomplete"
    summary: str = ""
    notes: list[str] = []
    warnings: list[str] = []
    # These are what ended this case of a suite early, such as a damaged model, and the exit code for that.
    error: str | None = None
    exit_code: int | None = None
    # This is why ONNX's checker rejects the model. It is asked only if a backend has failed.
    invalid_model: str | None = None
    # These are its findings other than a mismatch, such as failed gates.
    findings: list[str] = []
    # It measured memory or load time closely, for a gate or a search.
    compares_costs: bool = False
    # Its warnings fail it.
    strict: bool = False
    # This is the command that narrows down a mismatch or a crash, word by word.
    locate_command: list[str] = []
    # This is the command that finds the layers behind a regression in speed.
    layers_command: list[str] = []
    backends_named: bool = True
    # A suite's finished case has this hash of what it was given, by which --resume knows it.
    key: str | None = None
    seed: int | None = None
    inputs: list[TensorSpec] = []
    mix: MixSpec | None = None
    input_sets: int = 0
    input_set_sha256: list[str] = []
    # This is the index of the set on which the outputs only have to stay finite.
    large_set: int | None = None
    # These generated inputs had values moved into the domain of an operator such as Log.
    fitted_inputs: list[str] = []
    batch_size: int | None = None
    # This is the name of the user's function that stands in for top-1.
    metric: str | None = None
    # These are the sizes of the symbolic dimensions, and those of a generated model.
    dims: dict[str, int] = {}
    # These are the operations of one call, and the bytes that it must move.
    flops: int | None = None
    bytes: int | None = None
    roofline: Roofline | None = None
    agreement: list[Pair] = []
    # These say, for a mismatch, which side is nearer the truth and by what evidence.
    evidence: list[str] = []
    noise: list[Noise] = []
    results: list[Result] = []

    @property
    def every_diagnostic(self) -> list[Diagnostic]:
        return [*self.diagnostics, *(one for result in self.results for one in result.diagnostics)]

    def _list_for(self, diagnostic: Diagnostic) -> str | None:
        if diagnostic.kind in (
            Note.PROBABLY_WRONG,
            Note.OUTVOTED,
            Note.OWN_FAULT,
            Note.THROUGH_IMPORTER,
            Note.EXPORT_DIFFERS,
        ):
            return "evidence"
        return None if diagnostic.kind in VERDICTS else super()._list_for(diagnostic)

    def _migrated(self) -> Iterator[Diagnostic]:
        """Keeps the outcome that the case had by the rules of the release that stored it."""
        yield from stored("finding", self.findings)
        # No p99 is shown from so few samples, so that warning of the first reports has nothing to warn of.
        yield from stored("warning", (x for x in self.warnings if not x.startswith("too few samples for p99")))
        yield from stored("note", self.notes)
        missing = [result for result in self.results if result.status != "ok" and not result.export]
        may_excuse = not self.backends_named and len(self.results) - len(missing) >= 2
        for result in missing:
            is_excused = may_excuse and result.status in ("unsupported", "unavailable")
            yield (Note.EXCUSED if is_excused else Undecided.NO_RESULT).of(result.label)
        if self.exit_code:
            yield Undecided.CASE_ERROR.of(message=self.summary, exit_code=self.exit_code)
        elif self.verdict == "mismatch":
            yield Diagnostic(Finding.MISMATCH.value, "finding", text=self.summary or "the outputs differ")
        elif not self.results:
            kind = Undecided.SKIPPED if self.verdict == "skipped" else Undecided.CASE_ERROR
            yield kind.of(message=self.summary, exit_code=NO_RESULT)

    def drop_baselines(self) -> None:
        """Removes the backends that --against has added, which stand for another report."""
        self.results = [result for result in self.results if not result.is_baseline]

    @property
    def measure(self) -> str:
        """Words what its times are. Two cases can be compared in speed only if this is the same."""
        limit_ms = next((one.throughput.max_latency_ms for one in self.results if one.throughput), None)
        scenario = f"{self.scenario} on a mix" if self.mix else self.scenario
        return f"{scenario} within {limit_ms:g} ms" if limit_ms else scenario


Cause = Literal["operator", "fusion", "group", "rounding", "ties", "overflow", "failure", "export"]


class Node(_Record):
    # This is its position in the model's list of nodes, from 0.
    index: int
    name: str
    op_type: str
    outputs: list[str]


class ErrorPoint(_Record):
    # This is None where there is no such figure, as for another shape.
    rel_rms: float | None = None
    differs: bool = False


class NodeErrors(_Record):
    index: int
    name: str
    op_type: str
    # `carried` includes the error of all nodes before it, `own` is measured on the reference's inputs, and `fused` has
    # fusion left on up to there.
    carried: ErrorPoint | None = None
    own: ErrorPoint | None = None
    fused: ErrorPoint | None = None


class Location(Diagnosed, _Record):
    """Holds the content of `locate.json`, which has a format of its own."""

    format: int = 1
    backends: list[str]
    nodes: list[Node] = []
    # This is None where nothing was found.
    cause: Cause | None = None
    summary: str = "the run ended before the search had"
    # This is what the reduced model gave.
    evidence: list[str] = []
    # This says whether the reduced model, run again from its files, shows it too.
    confirmed: bool | None = None
    # This says, for each label, whether ONNX's reference evaluator agrees with that backend on the reduced model.
    third_opinion: dict[str, bool] = {}
    # These are further nodes that differ on their own.
    other_nodes: list[Node] = []
    notes: list[str] = []
    compiles: int = 0
    tolerance: float | None = None
    errors: list[NodeErrors] = []


class Stage(_Record):
    name: str
    # This is the label of the backend that it was compiled for.
    backend: str | None = None
    accuracy: Accuracy | None = None
    # This is measured against the baseline, over all samples, for the output that is the farthest off.
    rel_rms: float | None = None
    # These are the outputs that have NaN or infinity where the baseline's have numbers.
    not_finite: list[str] = []
    # This is counted for one sample.
    macs: int | None = None
    # This is the size of the ONNX file.
    size_bytes: int | None = None
    # This is the baseline's time ÷ its own. The verdict is on the baseline.
    speed_up: Ratio | None = None


class LayerSensitivity(_Record):
    name: str
    kind: Literal["conv", "dense", "attention"]
    # This counts among the layers of its kind.
    index: int
    # This is the error of the model's outputs when this layer alone is quantized.
    rel_rms: float | None = None
    # The larger the model is, the fewer calibration samples are used.
    samples: int = 0
    quantized: bool


class ChannelGroup(_Record):
    name: str
    before: int
    after: int


class Compression(Diagnosed, _Record):
    config: dict[str, Any] = {}
    # This is the name of the user's function that stands in for top-1.
    metric: str | None = None
    stages: list[Stage] = []
    sensitivity: list[LayerSensitivity] = []
    channels: list[ChannelGroup] = []
    notes: list[str] = []
    export: str | None = None


class Layer(_Record):
    """Describes one distinct layer of a model, and what it adds to the difference between two backends."""

    # This counts the distinct layers in the model's order, from 1.
    number: int
    # This is the name of the case that timed it.
    case: str
    op_types: list[str]
    # This gives the shapes of its first input and of its largest weight, in words.
    shapes: str
    # These name the main node of each place where it occurs. The first place was timed.
    nodes: list[str]
    count: int
    # This is the second backend's time less the first's, over all of its places. The other two end its interval.
    difference_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    # This is its part of all layers' differences, which are added up without their signs.
    share: float | None = None


class Layers(Diagnosed, _Record):
    """Holds what `layers` has found."""

    backends: list[str]
    # The largest share comes first.
    rows: list[Layer] = []
    # These are the second backend's time less the first's, for the whole model and for all layers together.
    whole_ms: float | None = None
    layers_ms: float | None = None
    # This is layers_ms ÷ whole_ms. It is None unless one backend is clearly faster on the whole model.
    explained: float | None = None
    notes: list[str] = []


class Report(_Record):
    format: Literal[1]
    lockstep_version: str = ""
    created: str = ""
    command: list[str] = []
    host: Host = Host()
    exit_code: int | None = None
    # This says why the run ended early, if it did.
    error: str | None = None
    # These hold the conclusion of a command that runs cases on the way to one, such as bisect.
    title: str | None = None
    summary: str | None = None
    location: Location | None = None
    compression: Compression | None = None
    layers: Layers | None = None
    cases: list[Case]


def json_schema() -> dict[str, Any]:
    return {"$schema": GenerateJsonSchema.schema_dialect, **Report.model_json_schema(), "title": "Lockstep report"}
