"""Assembles a report's case from what became of its backends."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic, Note, Undecided, of_kind
from lockstep._check.cross_check import reference_label
from lockstep._config.specs import CaseSpec
from lockstep._engines.discovery import own_code_sha256
from lockstep._render.sentences import add
from lockstep._render.summaries import summary_of
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.baselines import unlike_baselines
from lockstep._runner.case_run import CaseRun
from lockstep._runner.invalid_models import invalid_models
from lockstep._runner.result_checks import leaks, missing_results, one_sided_fallbacks
from lockstep._runner.scenarios import scenario_of
from lockstep._schema.measurements import MixSpec, Round
from lockstep._schema.outputs import TensorSpec
from lockstep._schema.report import Case, Host, Result
from lockstep._schema.verdicts import judge
from lockstep._stats import intervals
from lockstep._stats.costs import LOAD, MEMORY
from lockstep._stats.gates import cost_gates, gated, latency_gate, slowdown_gate
from lockstep._stats.noise import cpus_taken, noise_warnings, unlike_hardware
from lockstep._stats.ratios import Pairing, allowing_for_steal, differs_in_slow_calls
from lockstep._workload.workload import Workload, shape_key

_Fields = dict[str, Any]


def _identity(run: BackendRun) -> _Fields:
    """Returns the fields that say what ran, and where."""
    backend, wheel = run.backend, run.backend.wheel or run.backend.adapter_wheel
    found: _Fields = {"label": run.label, "backend": backend.text, "launcher": run.launcher, "options": backend.options}
    found |= {"engine": backend.engine and backend.engine.name, "version": backend.version or None}
    found["build"] = (
        f"wheel {wheel.path.name}, sha256 {wheel.sha256}" if wheel else backend.image and f"image {backend.image}"
    )
    found["code_sha256"] = backend.engine and own_code_sha256(backend.engine)
    if run.client:
        described = run.client.description
        # conda-forge adds its build number, as in 2.1.2.post4. Only `packages` keeps that.
        is_from_conda = backend.engine and backend.engine.conda_package
        if not (is_from_conda and described.version.startswith(f"{backend.version}.post")):
            found["version"] = described.version or found["version"]
        found |= {"engine": described.engine, "image_id": run.client.endpoint.image_id}
        found["packages"] = dict(sorted(described.packages.items()))
        found["host"] = {name: getattr(described.host, name) for name in Host.model_fields}
    return found


def _build(run: BackendRun) -> _Fields:
    """Returns the fields that say how the model was prepared."""
    if not (prepared := run.prepared):
        return {}
    found = {name: getattr(prepared, name) or None for name in ("converter", "schedules", "device")}
    copied = ["experimental", "cpuset", "inputs_sha256", "compile_s", "compile_cached"]
    copied += [] if prepared.cannot_run else ["transfer_ms", "first_run_ms"]
    op_types = (node.op_type for node in run.model.graph.makers.values())
    if run.opener.artifact.format == "onnx" and "DequantizeLinear" in op_types:
        copied.append("simulates_int8")
    found["options"] = dict(sorted(prepared.options.items()))
    found |= {"model_sha256": run.model.sha256, "format": run.opener.artifact.format}
    found["threads"] = prepared.engine_threads or prepared.threads
    found["fallbacks"] = [*prepared.fallbacks]
    return found | {name: getattr(prepared, name) for name in copied}


def _load(run: BackendRun) -> _Fields:
    """Returns how many CPUs other processes and the hypervisor took, if the turns were long enough to tell."""
    wall_s = sum(one.wall_s for one in run.loads)
    cpus = len(run.prepared.cpuset) if run.prepared else 1
    taken = {
        "other_load": sum(one.other_cpu_s for one in run.loads),
        "stolen_load": sum(one.stolen_cpu_s for one in run.loads),
    }
    return {name: cpus_taken(seconds, wall_s, len(run.loads), cpus) for name, seconds in taken.items()}


def _rounds(run: BackendRun, case: CaseRun) -> list[Round]:
    # A rate has no fastest call, which the allowance needs.
    if not (run.prepared and scenario_of(case.spec).times_calls):
        return case.rounds_of(run)
    return allowing_for_steal(case.rounds_of(run), (_load(run)["stolen_load"] or 0) / (len(run.prepared.cpuset) or 1))


def _timing(run: BackendRun, first: BackendRun, case: CaseRun) -> _Fields:
    found: _Fields = {"rounds": _rounds(run, case)}
    found["peak_rss_mb"] = max((one.peak_rss_mb for one in run.loads), default=0) or None
    found |= {"worker_peaks_mb": run.peaks_mb, "cold_loads_s": case.cold_loads_s.get(run.label, [])}
    found["leak_mb_per_call"] = case.leaks.get(run.label)
    if not (case.measured and run.is_finished and run.is_running):
        return found
    found |= case.measured.figures.get(run.label, {})
    if not (rounds := case.rounds_of(run)):  # No rate meets its limit.
        return found
    found["latency_ms"] = latency = intervals.latency(rounds)
    if work := case.placement.work_of(run):
        found["gflops"], found["intensity"] = work.flops / latency.median / 1e6, work.flops / (work.bytes or 1)
    if share := case.placement.share(run, rounds):
        found |= {"saves_arithmetic": True} if share > 1 else {"roofline_share": share}
    if case.rounds_of(first) and run is not first:
        machines = {one.client.description.host.machine_id for one in (run, first) if one.client}
        pairing = Pairing(_rounds(run, case), _rounds(first, case), run.engine == first.engine)
        median, mean, tail = pairing.median(), pairing.mean(), pairing.tail()
        median.across_hosts = len(machines) > 1
        if median.verdict == "same" and differs_in_slow_calls(median, mean, tail):
            median.verdict = "unclear"
        found |= {"vs_reference": median, "mean_vs_reference": mean, "tail_vs_reference": tail}
    return found | _load(run)


def _result(run: BackendRun, case: CaseRun) -> Result:
    found: _Fields = {"status": "error", "message": "the run ended before this backend had finished"}
    if run.failure:
        found = {"status": run.failure.status, "message": run.failure.message, "details": run.failure.details or None}
        found["cause"] = run.failure.cause
    elif run.is_finished:
        found = {"status": "ok"}
    if fallback := run.opener.fallback:
        found |= {"refusal": fallback.refusal.message, "rewrites": fallback.changes}
    notes = [Note.FROM_SERVICE.of(message=text) for text in (run.prepared.notes if run.prepared else ())]
    by_products = case.by_products[run.label]
    notes += [note for note in (case.measured.notes if case.measured else ()) if run.label in note.backends]
    notes = [*(fallback.notes if fallback else ()), *notes, *by_products.notes]
    if case.check:
        found |= {"agrees": case.check.agrees.get(run.label), "outputs": case.check.outputs.get(run.label, [])}
        found |= {"layer_check": case.check.layers.get(run.label), "loss": case.check.losses.get(run.label)}
        notes += case.check.notes.get(run.label, [])
    result = Result(
        **(found | _identity(run) | _build(run) | _timing(run, case.backends[0], case)),
        recompiles=run.recompiles,
        skipped_sets=run.answers.skipped_sets,
        accuracy=case.evaluation.accuracy.get(run.label) if case.evaluation else None,
        profile=by_products.operators,
        export=str(by_products.export_folder) if by_products.export_folder else None,
        baseline=case.spec.timing.baselines.get(run.label),
        is_baseline=bool(run.backend.recorded),
        outputs_file=by_products.outputs_file,
        diagnostics=[],
    )
    add(result, *(replace(note, backends=[run.label]) for note in notes))
    for output in result.outputs:
        output.note = next((one.text for one in result.diagnostics if one.output == output.name), None)
    return result


def _results(case: CaseRun) -> list[Result]:
    results = [_result(run, case) for run in case.backends]
    for result, other in gated(results):
        result.memory_ratio = MEMORY.paired(result.peaks_mb, other.peaks_mb)
        result.load_ratio = LOAD.paired(result.loads_s, other.loads_s)
        if result.baseline and result.latency_ms and other.latency_ms:
            result.vs_baseline = Pairing(result.rounds, other.rounds, result.engine == other.engine).median()
    for other, result in itertools.combinations([one for one in results[1:] if one.latency_ms], 2):
        if intervals.paired(result.rounds, other.rounds):
            pairing = Pairing(result.rounds, other.rounds, result.engine == other.engine)
            result.vs_others[other.label] = pairing.median()
            result.mean_vs_others |= {other.label: mean} if (mean := pairing.mean()) else {}
    complete, placement = scenario_of(case.spec).completed, case.placement
    pairs = zip(case.backends, results, strict=True)
    return [complete(result, results[0], placement.work_of(run), placement.roofline_of(run)) for run, result in pairs]


def _shape_notes(workload: Workload, runs: Sequence[BackendRun]) -> list[Diagnostic]:
    given = workload.input_sets[: workload.given_sets]
    if workload.mix or not (count := sum(shape_key(inputs) != shape_key(given[0]) for inputs in given)):
        return []
    costs = {run.label: [x.compile_s for x in run.recompiles if x.input_set < len(given)] for run in runs}
    compiles = [f"{label} ({sum(seconds):.2g} s)" for label, seconds in costs.items() if seconds]
    free = [label for label, seconds in costs.items() if not seconds]
    return [Note.OTHER_SHAPES.of(*free, count=count, total=len(given), compiles=compiles)]


def _needs_every_backend(spec: CaseSpec, results: Sequence[Result]) -> bool:
    # A gate is measured from the first backend, so the absence of that one is not excused.
    lacks_first = bool(spec.timing.gates) and results[0].status != "ok"
    return bool(spec.backends) or len(results) == 1 or lacks_first or (spec.check.has_gates and not results[0].accuracy)


def _diagnostics(run: CaseRun, workload: Workload, results: Sequence[Result]) -> Iterator[Diagnostic]:
    timing = run.spec.timing
    yield from workload.notes
    yield from run.evaluation.diagnostics if run.evaluation else ()
    yield from run.diagnostics
    yield from _shape_notes(workload, [one for one in run.backends if one.is_running])
    yield from slowdown_gate(results, timing.max_slowdown, timing.comparisons)
    yield from latency_gate(results)
    yield from leaks(results)
    if not run.check:
        return
    yield from cost_gates(results, timing)
    yield from unlike_baselines(run.backends, results, workload)
    yield from invalid_models(run.backends)
    yield from run.check.diagnostics
    yield from missing_results(results, are_named=_needs_every_backend(run.spec, results))
    yield from one_sided_fallbacks(results)
    yield from unlike_hardware(results)
    yield from noise_warnings(results)
    if (work := run.placement.work.get(None)) and work.uncounted:
        yield Note.UNCOUNTED.of(operators=[*work.uncounted])
    if saving := [result.label for result in results if result.saves_arithmetic]:
        yield Note.SAVES_ARITHMETIC.of(*saving)


def _measured(run: CaseRun, workload: Workload, results: list[Result]) -> _Fields:
    work = run.placement.work.get(None)
    check, mix = run.check, workload.mix
    dims = {name: size for name, size in workload.shapes.dims.items() if not mix or name not in mix.dimensions}
    return {
        "backends_named": _needs_every_backend(run.spec, results),
        "agreement": check.pairs if check else [],
        "noise": check.noise if check else [],
        "model_sha256": workload.model.sha256,
        "model_commit": workload.commit,
        "reference": reference_label(workload, [result.label for result in results]),
        "inputs": [TensorSpec(name=n, shape=[*x.shape], dtype=x.dtype.name) for n, x in workload.input_sets[0].items()],
        "mix": mix and MixSpec(dimensions=[*mix.dimensions], sizes=mix.sizes, total=mix.total, sha256=mix.sha256),
        "input_sets": len(workload.input_sets),
        "input_set_sha256": [*workload.input_set_sha256],
        "only_timed": workload.spec.inputs.is_only_timed,
        "large_set": workload.large_set,
        "fitted_inputs": [*workload.fitted_inputs],
        "batch_size": workload.spec.inputs.shape.batch_size,
        "metric": run.evaluation.metric if run.evaluation else None,
        "dims": {**workload.sizes, **dims},
        "flops": work.flops if work else None,
        "bytes": work.bytes if work else None,
        "roofline": run.placement.roofline,
        "results": results,
    }


def assemble(run: CaseRun, ending: Diagnostic | None = None) -> Case:
    """Returns the case as it stands, so that an interrupted run still reports what it has.

    `ending` says why it has ended early, if that is known.
    """
    spec, workload = run.spec, run.workload
    found: _Fields = {"name": spec.name, "model": spec.model.source, "seed": spec.inputs.seed}
    found |= {"backends_named": bool(spec.backends), "strict": spec.check.strict}
    found["compares_costs"] = any(cost.is_wanted(spec.timing) for cost in (MEMORY, LOAD))
    found["scenario"] = scenario_of(spec).name
    diagnostics = [ending] if ending else [] if run.check else [Undecided.UNFINISHED.of()]
    if workload and run.backends:
        results = _results(run)
        found |= _measured(run, workload, results)
        diagnostics += _diagnostics(run, workload, results)
    case = Case(**found, diagnostics=[])
    add(case, *diagnostics)
    invalid = of_kind(diagnostics, Undecided.INVALID_MODEL, Caution.CHECKER_REJECTS)
    case.invalid_model = invalid[0].facts["reason"] if invalid else None
    case.verdict = judge(case.diagnostics).verdict
    case.summary = summary_of(case)
    return case


@contextlib.contextmanager
def reported_in(cases: list[Case], run: CaseRun) -> Iterator[CaseRun]:
    """Adds the case to `cases` when the block ends, however it ends."""
    try:
        yield run
    finally:
        cases.append(assemble(run))
