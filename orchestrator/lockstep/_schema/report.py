"""Defines `report.json`, format 1.

Fields may be added; none may change its meaning. docs/reference/report.md describes them.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Final, Literal

from pydantic.json_schema import GenerateJsonSchema

from lockstep._base.diagnostics import Diagnostic, Finding, Note, Severity, Undecided
from lockstep._base.errors import NO_RESULT, FailureCause, Status
from lockstep._schema.compression import Compression
from lockstep._schema.diagnosed import STORED, Diagnosed, stored
from lockstep._schema.layers import Layers
from lockstep._schema.location import Location
from lockstep._schema.measurements import (
    Generation,
    ImportedLog,
    Latency,
    MixSpec,
    OperatorTime,
    Ratio,
    Recompile,
    Roofline,
    Round,
    ServedMix,
    Throughput,
)
from lockstep._schema.outputs import (
    Accuracy,
    LayerCheck,
    Loss,
    Noise,
    Output,
    Pair,
    TensorSpec,
)
from lockstep._schema.record import Record
from lockstep._schema.verdicts import VERDICTS, CaseVerdict

FORMAT: Final = 1


class Host(Record):
    cpu: str = ""
    architecture: str = ""
    kernel: str = ""
    cpuset: list[int] = []
    cores: int = 0
    cpu_quota: float = 0
    machine_id: str = ""


class Result(Diagnosed, Record):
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


class Case(Diagnosed, Record):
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


class Report(Record):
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
