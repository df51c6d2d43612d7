"""Times a model on two backends, and then each of its distinct layers alone."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.progress import Progress
from lockstep._base.tensor_files import write_npz
from lockstep._config.specs import CaseSpec, CheckSpec, Request, RunSettings, ShapeRequest
from lockstep._engines.backends import on_device
from lockstep._onnx.model import load_model
from lockstep._onnx.shapes import resolve_shapes
from lockstep._output.folders import check_part, make_folder, writing
from lockstep._output.reports import RunFolder, reporting
from lockstep._render import wording
from lockstep._render.sentences import add
from lockstep._runner.assembly import reported_in
from lockstep._runner.case_run import CaseRun
from lockstep._runner.follow_ups import locate_command, rerun_command
from lockstep._runtime.pool import ServicePool
from lockstep._schema.layers import Layers
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Case
from lockstep._workflows.layers.cutting import DistinctLayer, ModelCutter, distinct_layers
from lockstep._workflows.layers.intermediates import intermediates
from lockstep._workflows.layers.ranking import rank, settle_first_place
from lockstep._workflows.run import case_for
from lockstep._workload.making import folded, onnx_workload
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

# The default --max-time of a layer is short, since a model has dozens.
_LAYER_S = 1.0


class _LayerTimer:
    """Runs the cases of one report."""

    def __init__(self, workload: Workload, pool: ServicePool, settings: RunSettings, folder: RunFolder) -> None:
        self._workload, self._pool, self._settings, self._folder = workload, pool, settings, folder
        self._cutters = [ModelCutter(workload, one) for one in (workload.model, *workload.other_models.values())]
        self.layers = distinct_layers(self._cutters, workload.spec.name)

    def _run(self, workload: Workload, settings: RunSettings) -> Case:
        cases, spec = self._folder.report.cases, workload.spec
        cases[:] = [case for case in cases if case.name != spec.name]
        with reported_in(cases, CaseRun(spec)) as run:
            run.run(workload, spec.backends, self._pool, self._pool.progress, settings)
        return cases[-1]

    def run_whole(self, workload: Workload, given: CaseSpec) -> Case:
        case = self._run(workload, self._settings)
        case.locate_command = locate_command(case, given, given.backends, self._settings)
        return case

    def _workload_of(self, layer: DistinctLayer, values: Tensors, folder: Path, max_time_s: float) -> Workload:
        whole, inputs = self._workload, {name: values[name] for name in layer.inputs}
        paths = [folder / "model.onnx", *(folder / f"model-{number}.onnx" for number in (2, 3))]
        for cutter, part, path in zip(self._cutters, layer.parts, paths, strict=False):
            cutter.save(part, inputs, path)
        main, *others = map(load_model, paths[: len(self._cutters)])
        tolerances = {name: x for name, x in whole.spec.check.tolerances.items() if name in (None, *main.outputs)}
        check = CheckSpec(
            tolerances=tolerances,
            strict=whole.spec.check.strict,
            quick=True,
            compares_top1=False,
            needs_evidence=False,
            records_noise=False,
        )
        timing = replace(whole.spec.timing, max_time_s=max_time_s, max_slowdown=None)
        timing = replace(timing, max_memory_rise=None, max_load_rise=None)
        # The whole model has been tuned, and its records apply to the layers.
        backends = tuple(backend.without_tuning() for backend in whole.spec.backends)
        spec = CaseSpec(layer.row.case, backends, whole.spec.model, check=check, timing=timing)
        shapes = resolve_shapes(main, ShapeRequest({name: array.shape for name, array in inputs.items()}))
        return Workload(spec, main, shapes, [inputs], other_models=dict(zip(whole.other_models, others, strict=True)))

    def run_layer(self, layer: DistinctLayer, values: Tensors, max_time_s: float) -> None:
        with scratch_folder() as folder:
            self._run(self._workload_of(layer, values, folder, max_time_s), self._settings.updated(export=None))

    def save_layer(self, layer: DistinctLayer, values: Tensors) -> None:
        """Times a layer from its reproducer, which holds its model, its inputs and the command that runs them."""
        part, export = _folder_name(layer), self._settings.export
        staged, final = self._folder.staging.files / part, self._folder.path / part
        with writing(final):
            staged.mkdir()
            workload = self._workload_of(layer, values, staged, self._workload.spec.timing.max_time_s)
            write_npz(staged / "inputs.npz", workload.input_sets[0])
        own_inputs = bool(self._workload.spec.inputs.sources) and not self._settings.export_inputs
        # A layer's inputs come from the user's data, so its export must not take them for generated ones.
        workload = replace(workload, spec=workload.spec.updated(sources=(staged / "inputs.npz",) if own_inputs else ()))
        case = self._run(workload, self._settings.updated(export=export and export / part))
        models = {label: model.files[0].path.name for label, model in workload.other_models.items()}
        command = wording.shell_line(rerun_command(workload.spec, models))
        self._folder.staging.write(f"{part}/command.txt", f"{command}\n")
        self._folder.staging.write(f"{part}/versions.txt", wording.versions(case.results))


def _at_one_size(workload: Workload, notes: list[Diagnostic]) -> Workload:
    """Returns the workload whose layers are timed. Of a mix, that has the request nearest to the mean size."""
    if not (mix := workload.mix):
        return workload
    inputs = mix.nearest(statistics.fmean(mix.sizes))
    sizes = {name: inputs[source].shape[axis] for name, (source, axis) in mix.dimensions.items()}
    notes.append(Note.LAYERS_AT_ONE_SIZE.of(sizes=sizes))
    shapes = workload.shapes_of(inputs)
    model = folded(workload.model, shapes.by_input) if workload.unfolded else workload.model
    return replace(workload.only(inputs), model=model, shapes=shapes, expected=())


def _folder_name(layer: DistinctLayer) -> str:
    return f"layer-{layer.row.number}"


def _chosen(found: Sequence[DistinctLayer], names: Sequence[str]) -> list[DistinctLayer]:
    by_name = {name: layer for layer in found for name in layer.node_names} | {str(x.row.number): x for x in found}
    for name in (name for name in names if name not in by_name):
        advice = f"give a number from 1 to {len(found)}" if name.isdecimal() else choices(name, sorted(by_name))
        raise UsageError(f"--save: the model has no layer {name!r}: {advice}")
    return [layer for layer in found if any(by_name[name] is layer for name in names)]


def _time_layers(found: Layers, spec: CaseSpec, saved: Sequence[str], request: Request, folder: RunFolder) -> None:
    settings, report = request.settings, folder.report
    with contextlib.closing(ServicePool(settings, Progress())) as pool:
        pool.are_built(spec.backends)
        given, notes = onnx_workload(spec, "layers", pool)
        workload = _at_one_size(given, notes)
        add(found, *notes, *([Note.HOLDS_USER_DATA.of()] if saved and spec.inputs.sources else []))
        timer = _LayerTimer(workload, pool, settings, folder)
        chosen = _chosen(timer.layers, saved) if saved else timer.layers
        if not chosen:
            raise UsageError(f"{spec.model.source} has no layer that computes on its inputs")
        if workload.other_models and len(timer.layers) == 1:
            add(found, Note.CUT_BY_NAMES.of())
        folder.parts = [_folder_name(layer) for layer in chosen if saved]
        for part in folder.parts:
            check_part(folder.path, part, "reproducer", "command.txt")
        found.rows = [layer.row for layer in chosen]
        whole = None if saved else timer.run_whole(given, spec)
        if whole and any(result.status == "unavailable" for result in whole.results):
            return
        values = intermediates(workload, [*dict.fromkeys(name for layer in chosen for name in layer.inputs)], pool)
        layer_s = _LAYER_S if request.given.get("max_time") is None else spec.timing.max_time_s
        try:
            for layer in chosen:
                timer.save_layer(layer, values) if saved else timer.run_layer(layer, values, layer_s)
            if not (saved or spec.timing.iterations):
                settle_first_place(
                    lambda: rank(found, whole, {case.name: case for case in report.cases}),
                    lambda row, factor: timer.run_layer(timer.layers[row.number - 1], values, factor * layer_s),
                )
        finally:
            rank(found, whole, {case.name: case for case in report.cases})
            places = {row.case: place for place, row in enumerate(found.rows)}
            report.cases.sort(key=lambda case: places.get(case.name, -1))


def time_layers(model: str, saved: Sequence[str], request: Request) -> RunFolder:
    spec, settings = case_for(model, request), request.settings
    if len(spec.backends) != 2:
        raise UsageError("layers takes two backends, the reference first: -b onnxruntime -b tvm")
    if settings.save_outputs:
        raise UsageError("layers has no --save-outputs: save a layer with --save, and run that")
    spec = spec.updated(backends=tuple(on_device(spec.backends, spec.timing.device)), records_noise=False)
    if settings.export:
        make_folder(settings.export, "--export")
    with reporting(settings.out) as folder:
        report = folder.report
        report.layers = Layers(backends=[backend.label for backend in spec.backends])
        _time_layers(report.layers, spec, saved, request, folder)
        report.exit_code = exit_code(report)
    return folder
