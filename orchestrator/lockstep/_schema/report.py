"""Defines `report.json`, format 1.

Fields may be added; none may change its meaning. Their descriptions are published in docs/report.schema.json.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Final, Literal

from pydantic import Field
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
    cpu: str = Field(default="", description="The CPU's model name.")
    architecture: str = Field(default="", description="The instruction set, such as x86_64.")
    kernel: str = Field(default="", description="The kernel's release.")
    cpuset: list[int] = Field(default=[], description="The CPUs that the process may run on.")
    cores: int = Field(default=0, description="The physical cores in the cpuset, held to the quota.")
    cpu_quota: float = Field(default=0, description="The quota in CPUs, or 0 for none.")
    machine_id: str = Field(default="", description="It is equal for all processes on one running machine.")


class Result(Diagnosed, Record):
    label: str = Field(description="The backend's name in this report.")
    backend: str = Field(description="The backend, in the syntax of -b.")
    engine: str | None = Field(default=None, description="The engine's name.")
    version: str | None = Field(default=None, description="The engine's version.")
    options: dict[str, str] = Field(default={}, description="The options as they took effect.")
    build: str | None = Field(default=None, description="The user's own wheel or image.")
    code_sha256: str | None = Field(
        default=None,
        description="A hash of the code of a plug-in or of tvm-lockstep, which their version does not name.",
    )
    launcher: str | None = Field(default=None, description="How its service was started.")
    host: Host | None = Field(default=None, description="The machine that it ran on.")
    status: Status = Field(description="How it ended.")
    message: str | None = Field(default=None, description="Why it failed.")
    details: str | None = Field(default=None, description="A traceback, or the end of what the worker printed.")
    cause: FailureCause | None = Field(
        default=None,
        description="`optimiser` if it runs with its optimisations off, and `platform` if it has no build here.",
    )
    notes: list[str] = Field(default=[], description="The sentences of its notes and warnings.")
    refusal: str | None = Field(
        default=None, description="How it refused the ONNX file as given, if it was then offered a rewrite."
    )
    rewrites: list[str] = Field(default=[], description="What Lockstep changed in the rewrite that it accepted.")
    fallbacks: list[str] | None = Field(
        default=None,
        description="The optimisations that it gave up, since they failed or gave wrong results. Null means unknown.",
    )
    format: str | None = Field(default=None, description="The format in which it was given the model.")
    converter: str | None = Field(
        default=None, description="What turned the model into the engine's own form, if that is no part of the engine."
    )
    schedules: str | None = Field(
        default=None,
        description="`rules` or `MetaSchedule` for tvm, and `lockstep` or `lockstep, tuned` for tvm-lockstep. It is "
        "null where Lockstep scheduled nothing.",
    )
    device: str | None = Field(default=None, description="The GPU or the remote device.")
    experimental: bool = Field(default=False, description="Whether it has had little testing on such hardware.")
    simulates_int8: bool | None = Field(
        default=None, description="Whether it computed a QDQ model in float. It is null for other models."
    )
    model_sha256: str | None = Field(default=None, description="A hash of the model that it was given.")
    inputs_sha256: str | None = Field(default=None, description="A hash of its inputs, made by the worker itself.")
    threads: int | None = Field(default=None, description="The threads that it ran with.")
    cpuset: list[int] = Field(default=[], description="The CPUs that its worker was held to.")
    compile_s: float | None = Field(default=None, description="The time to compile the model.")
    compile_cached: bool | None = Field(default=None, description="Whether the cache had the compiled model.")
    recompiles: list[Recompile] = Field(
        default=[], description="An entry for each input set whose shape needed another compilation."
    )
    skipped_sets: list[int] = Field(
        default=[],
        description="The extra input sets, from 0, on which it was not checked, since the model or the engine does "
        "not accept them.",
    )
    transfer_ms: float | None = Field(
        default=None, description="The time to copy the inputs in, before the timed calls."
    )
    first_run_ms: float | None = Field(default=None, description="The time of the first call.")
    peak_rss_mb: float | None = Field(
        default=None,
        description="The worker's peak memory from its first run on, which leaves out compiling. On a GPU, it is what "
        "the worker holds of the GPU's memory.",
    )
    worker_peaks_mb: list[float] = Field(default=[], description="The peak of each worker that was timed.")
    cold_loads_s: list[float] = Field(
        default=[], description="Each load time that a gate measured: compiling with no cache, and the first call."
    )
    leak_mb_per_call: float | None = Field(default=None, description="The growth of its memory, if it leaks.")
    other_load: float | None = Field(
        default=None,
        description="How many CPUs other processes took during its turns. It is null if the turns were too short to "
        "tell.",
    )
    stolen_load: float | None = Field(default=None, description="The same for the hypervisor.")
    latency_ms: Latency | None = Field(default=None, description="Statistics of the time per call.")
    gflops: float | None = Field(default=None, description="GFLOP/s at the median time.")
    intensity: float | None = Field(default=None, description="The operations for each byte, of the model that it ran.")
    roofline_share: float | None = Field(
        default=None, description="The least time that the case's roofline allows ÷ the median time."
    )
    saves_arithmetic: bool = Field(default=False, description="Whether it beat the roofline, and so has no share.")
    vs_reference: Ratio | None = Field(
        default=None, description="Its time ÷ the first backend's. It is null if the reference failed."
    )
    vs_others: dict[str, Ratio] = Field(
        default={}, description="Its ratios to the earlier backends other than the first, by label."
    )
    mean_vs_others: dict[str, Ratio] = Field(default={}, description="The same for the means.")
    mean_vs_reference: Ratio | None = Field(
        default=None, description="The same for the means, where there are enough samples."
    )
    tail_vs_reference: Ratio | None = Field(
        default=None, description="The same for the 95th percentiles, where there are enough samples."
    )
    baseline: str | None = Field(
        default=None, description="With --against, the label of the old backend that it is gated against."
    )
    is_baseline: bool = Field(default=False, description="Whether it is such an old backend itself.")
    vs_baseline: Ratio | None = Field(default=None, description="Its time ÷ its baseline's.")
    memory_ratio: Ratio | None = Field(
        default=None,
        description="Its peak memory ÷ that of its baseline, or else of the first backend. `slower` means more.",
    )
    load_ratio: Ratio | None = Field(default=None, description="The same for the load time.")
    mix: ServedMix | None = Field(
        default=None, description="How it served a mix. Its ratios are then those of the means."
    )
    throughput: Throughput | None = Field(default=None, description="The figures of the scenario `throughput`.")
    generation: Generation | None = Field(default=None, description="The figures of the scenario `generate`.")
    agrees: bool | None = Field(
        default=None,
        description="Whether its outputs and layers agree with the reference. It is null if the reference failed.",
    )
    layer_check: LayerCheck | None = Field(
        default=None, description="It is null under --quick, and with nothing to compare."
    )
    loss: Loss | None = Field(default=None, description="It is set for another precision than the reference's.")
    accuracy: Accuracy | None = Field(default=None, description="Its scores on the user's data.")
    log: ImportedLog | None = Field(default=None, description="What `import-log` read.")
    outputs: list[Output] = Field(
        default=[], description="Each output, and its comparison with the reference on the worst input set."
    )
    outputs_file: str | None = Field(
        default=None,
        description="With --save-outputs, an .npz file with the outputs for the first input set. The path is relative"
        " to the report.",
    )
    export: str | None = Field(default=None, description="With --export, the export's folder.")
    profile: list[OperatorTime] = Field(default=[], description="With --profile, the time of each operator.")
    image_id: str | None = Field(default=None, description="The id of the Docker image that ran.")
    packages: dict[str, str] = Field(default={}, description="The version of each package in its environment.")
    rounds: list[Round] = Field(default=[], description="The raw samples.")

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

    name: str = Field(description="The name by which `compare` joins two reports.")
    model: str = Field(default="", description="The model as it was named.")
    model_sha256: str | None = Field(default=None, description="A hash of the model.")
    model_commit: str | None = Field(default=None, description="The commit that an hf: model came from.")
    scenario: str = Field(
        default="latency",
        description="`latency`, `throughput` or `generate`. The times in `rounds` and `latency_ms` are then those of "
        "a call, of a sample under load, or of a step.",
    )
    reference: str | None = Field(default=None, description="What the outputs were compared with.")
    verdict: CaseVerdict = Field(default="incomplete", description="The verdict on the outputs.")
    summary: str = Field(default="", description="The outcome in words.")
    notes: list[str] = Field(default=[], description="The sentences of the notes.")
    warnings: list[str] = Field(default=[], description="The sentences of the warnings.")
    error: str | None = Field(
        default=None, description="The error that ended this case of a suite early, such as a damaged model."
    )
    exit_code: int | None = Field(default=None, description="The exit code for that error.")
    invalid_model: str | None = Field(
        default=None, description="Why ONNX's checker rejects the model. It is set only if a backend has failed."
    )
    findings: list[str] = Field(
        default=[], description="The sentences of the findings that the summary does not hold, such as failed gates."
    )
    compares_costs: bool = Field(
        default=False, description="Whether memory or load time was measured closely, for a gate or a search."
    )
    strict: bool = Field(default=False, description="Whether warnings fail the case.")
    locate_command: list[str] = Field(
        default=[], description="The words of the command that narrows down a mismatch or a crash."
    )
    layers_command: list[str] = Field(
        default=[], description="The words of the command that finds the layers behind a regression in speed."
    )
    backends_named: bool = Field(
        default=True, description="Whether the user named the backends, rather than taking the default."
    )
    key: str | None = Field(
        default=None, description="A hash of what a suite's finished case was given, by which --resume recognises it."
    )
    seed: int | None = Field(default=None, description="The seed of the generated inputs.")
    inputs: list[TensorSpec] = Field(default=[], description="The model's inputs.")
    mix: MixSpec | None = Field(default=None, description="It is set if the timed requests differ in size.")
    input_sets: int = Field(default=0, description="The number of input sets.")
    input_set_sha256: list[str] = Field(default=[], description="A hash of each input set.")
    only_timed: bool = Field(
        default=False, description="Whether it lacks the input sets that are generated only to be checked."
    )
    large_set: int | None = Field(
        default=None, description="The index of the set of large values, on which the outputs only have to stay finite."
    )
    fitted_inputs: list[str] = Field(
        default=[], description="The generated inputs that had values moved into the domain of an operator such as Log."
    )
    batch_size: int | None = Field(default=None, description="The samples in one call.")
    metric: str | None = Field(default=None, description="The name of the user's function that stands in for top-1.")
    dims: dict[str, int] = Field(
        default={}, description="The sizes of the symbolic dimensions, and those of an ops: model."
    )
    flops: int | None = Field(default=None, description="The operations of one call.")
    bytes: int | None = Field(default=None, description="The bytes that one call must move.")
    roofline: Roofline | None = Field(default=None, description="The machine's limits.")
    agreement: list[Pair] = Field(default=[], description="An entry for each pair of backends.")
    evidence: list[str] = Field(default=[], description="For a mismatch, which side is probably wrong, and why.")
    noise: list[Noise] = Field(default=[], description="The rounding noise, where it was measured. `compare` reads it.")
    results: list[Result] = Field(default=[], description="A result for each backend, in the order of -b.")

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
    format: Literal[1] = Field(description="The version of this format.")
    lockstep_version: str = Field(default="", description="The release that wrote the report.")
    created: str = Field(default="", description="When the run began, in ISO 8601.")
    command: list[str] = Field(default=[], description="The words of the command.")
    host: Host = Field(default=Host(), description="The machine that ran the command.")
    exit_code: int | None = Field(default=None, description="How the command ended.")
    error: str | None = Field(default=None, description="Why the run ended early, if it did.")
    title: str | None = Field(default=None, description="The headline of `bisect` or `locate`.")
    summary: str | None = Field(default=None, description="The conclusion of `bisect` or `locate`.")
    location: Location | None = Field(default=None, description="What `locate` found, as in locate.json.")
    compression: Compression | None = Field(default=None, description="What `compress` did.")
    layers: Layers | None = Field(default=None, description="What `layers` found.")
    cases: list[Case] = Field(description="Each is one model with its inputs and settings.")


def json_schema() -> dict[str, Any]:
    return {"$schema": GenerateJsonSchema.schema_dialect, **Report.model_json_schema(), "title": "Lockstep report"}
