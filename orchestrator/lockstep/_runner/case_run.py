"""Running one case: prepare, collect outputs, time, and judge."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.progress import Progress, Update
from lockstep._base.tensor_files import write_npz
from lockstep._base.text import listed
from lockstep._check.accuracy import load_metric
from lockstep._check.cross_check import cross_check
from lockstep._engines.backends import Backend
from lockstep._output.exports import check_export, file_names
from lockstep._output.folders import writing
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.evaluation import evaluate
from lockstep._runner.scenarios.latency import Timing
from lockstep._runtime.client import Client
from lockstep._runtime.pool import ServicePool
from lockstep._schema.report import Case, TensorSpec
from lockstep._stats import intervals as statistics
from lockstep._stats.noise import noise_warnings
from lockstep._workload.workload import Workload
from lockstep_proto._host import describe_host


@dataclass(frozen=True)
class Extras:
    """What is asked of each backend once it has been timed."""

    profile: bool = False
    export: Path | None = None
    # Labels.
    not_exported: Sequence[str] = ()
    # Called once a case has results to report, though unfinished ones.
    on_start: Callable[[], None] | None = None
    # Called before the workers end.
    then: Callable[[Sequence[BackendRun], Update], None] | None = None

    def folders(self, labels: list[str]) -> list[Path | None]:
        named = zip(labels, file_names(labels), strict=True)
        return [self.export / name if self.export and label not in self.not_exported else None for label, name in named]


def _common_threads(case: Case, workload: Workload, contenders: Sequence[BackendRun]) -> int:
    hosts = [contender.result.host for contender in contenders if contender.result.host]
    cores = [host.cores for host in hosts]
    if any(contender.result.launcher != "remote" for contender in contenders):
        cores.append(describe_host()["cores"])  # a container does not see the quota that we run under
    threads = workload.spec.threads or min(cores, default=1)
    if hosts and threads > (cpus := min(len(host.cpuset) for host in hosts)):
        case.warnings.append(f"{threads} threads share {cpus} CPUs, which hurts engines unequally: lower --threads")
    return threads


def _prepare_and_time(workload: Workload, contenders: Sequence[BackendRun], threads: int, update: Update) -> None:
    def show(label: str, done: float, detail: str) -> None:
        update(f"{label}, {detail}", done)

    def renew() -> None:
        for contender in contenders:
            if contender.is_running:
                contender.renew()

    for index, contender in enumerate(contenders):
        if contender.is_running:
            progress = functools.partial(show, contender.label, index / len(contenders))
            progress("preparing")
            contender.prepare(threads, progress)
            for input_set in range(len(workload.input_sets)):
                contender.answer(input_set)
    Timing(contenders, workload, renew, update).run()
    for contender in contenders:
        contender.answer()  # an engine that goes wrong after many runs was timed going wrong


def _after_timing(case: Case, contenders: Sequence[BackendRun], extras: Extras, update: Update) -> None:
    if extras.then:
        extras.then(contenders, update)
    for contender, folder in zip(contenders, extras.folders([one.label for one in contenders]), strict=True):
        if folder:
            update(f"{contender.label}, exporting", None)
            if not contender.export(folder):
                case.findings.append(f"{contender.label} could not be exported")
        case.findings += [f"{contender.label} could not write {path}" for path in contender.write_files()]
        if extras.profile:
            update(f"{contender.label}, profiling", None)
            contender.profile()
        contender.finish()


def _summarise_timing(workload: Workload, contenders: Sequence[BackendRun]) -> None:
    first = contenders[0]
    for contender in contenders:
        result = contender.result
        if contender.is_running:
            result.latency_ms = statistics.latency(result.rounds)
            result.gflops = workload.flops and workload.flops / result.latency_ms.median / 1e6
            if first.is_running and contender is not first:
                result.vs_reference = statistics.ratio(result.rounds, first.result.rounds)
                machines = {one.host.machine_id for one in (result, first.result) if one.host}
                result.vs_reference.across_hosts = len(machines) > 1


def _unlike_hardware(case: Case) -> list[str]:
    timed = [(result, result.vs_reference) for result in case.results if result.vs_reference]
    apart = {
        "device": [result.label for result, _ in timed if result.device != case.results[0].device],
        "host": [result.label for result, ratio in timed if ratio.across_hosts],
    }
    return [
        f"{listed(labels)} ran on another {kind} than the first, so the ratio compares {kind}s too"
        for kind, labels in apart.items()
        if labels
    ]


def _other_shapes(workload: Workload, contenders: Sequence[BackendRun]) -> list[str]:
    shapes = [[array.shape for array in inputs.values()] for inputs in workload.input_sets]
    if not (count := sum(one != shapes[0] for one in shapes)):
        return []
    results = [contender.result for contender in contenders if contender.is_running]
    costs = [f"{r.label} ({sum(one.compile_s for one in r.recompiles):.2g} s)" for r in results if r.recompiles]
    free = [result.label for result in results if not result.recompiles]
    parts = [f"{count} of {len(shapes)} input sets differ in shape from the first, which is the one timed"]
    parts += [f"compiled again for each: {listed(costs)}"] * bool(costs) + [
        f"one build for all: {listed(free)}"
    ] * bool(free)
    return ["; ".join(parts)]


def run_case(
    case: Case,
    workload: Workload,
    backends: Sequence[Backend],
    services: ServicePool,
    progress: Progress,
    extras: Extras,
) -> list[BackendRun]:
    """Fills in `case` as it goes, so that an interrupted run still reports what it has."""
    case.model_sha256, case.flops, case.notes = workload.model.sha256, workload.flops, workload.notes
    case.model_commit = workload.commit
    metric = load_metric(workload.spec.metric) if workload.spec.metric else None
    case.inputs = [
        TensorSpec(name=n, shape=list(a.shape), dtype=a.dtype.name) for n, a in workload.input_sets[0].items()
    ]
    case.input_sets, case.input_set_sha256 = len(workload.input_sets), workload.input_set_sha256
    case.batch_size = workload.spec.shape.batch_size
    case.reference = backends[0].label if not workload.expected else "expected"
    while workload.expected and case.reference in [backend.label for backend in backends]:
        case.reference += " outputs"
    for folder in filter(None, extras.folders([backend.label for backend in backends])):
        check_export(folder)
    clients = services.connect(backends)
    contenders = [
        BackendRun(b, services.launcher_name(b), client, workload) for b, client in zip(backends, clients, strict=True)
    ]
    case.results = [contender.result for contender in contenders]
    if extras.on_start:
        extras.on_start()
    with progress.step(f"Running {case.name}") as update:
        _prepare_and_time(workload, contenders, _common_threads(case, workload, contenders), update)
        evaluate(case, workload, contenders, metric, update)
        case.input_sets = len(workload.input_set_sha256)
        _after_timing(case, contenders, extras, update)
        _summarise_timing(workload, contenders)
        update("cross-checking", None)
        cross_check(case, workload, [one for one in contenders if one.label not in workload.only_timed])
        case.notes += _other_shapes(workload, contenders)
        case.warnings += _unlike_hardware(case) + noise_warnings(case.results)
    for client in clients:
        if isinstance(client, Client):
            client.release(blobs=True)
    return contenders


def save_outputs(contenders: Sequence[BackendRun], case_number: int, folder: Path) -> None:
    for index, contender in enumerate(contenders):
        if contender.answers:
            label = re.sub(r"[^\w.@-]+", "_", contender.label)[:60]
            contender.result.outputs_file = f"outputs/{case_number}-{index + 1}-{label}.npz"
            with writing(Path(contender.result.outputs_file)):
                write_npz(folder / contender.result.outputs_file, contender.answers[0].outputs)
