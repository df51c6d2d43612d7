"""Has each backend run a copy of its model that shows the tensors between its layers, and judges those."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._check.layers.findings import LayerFindings, not_checked
from lockstep._check.layers.rule import RIGHT, LayerError
from lockstep._check.precisions import are_alike, arithmetic_of, coarseness, coarsest
from lockstep._engines.discovery import sums_in_half
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._onnx.model import Model
from lockstep._onnx.noisy import Rounding
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.layer_check.judge import LayerJudge
from lockstep._runner.layer_check.showing import Shown, showing
from lockstep._runner.layer_check.subject import Failure, Subject
from lockstep._runner.layer_check.trial import Judged, Trial, scores_of
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._schema.outputs import LayerCheck, LayerLoss
from lockstep._workload.workload import Workload, shape_key
from lockstep_proto._tensors import Tensors

# One copy shows this much. A larger model gets several, up to this many, which are spread over it.
_COPY_BYTES, _MOST_COPIES = 1 << 30, 4
# A larger layer is left out, since measuring its noise takes several times its size.
_LAYER_BYTES = 256 << 20
_MOST_SETS = 4
_MOST_FAULTS, _MOST_LOSSES = 20, 3

# These are the graphs that a backend runs in place of the case's model, each with inputs for it.
InnerGraphs = Callable[[], Sequence[tuple[Model, Tensors]]]


def _spread(parts: Sequence[list[Layer]]) -> list[int]:
    return sorted({round(place) for place in np.linspace(0, len(parts) - 1, _MOST_COPIES)}) if parts else []


def _ends_and_sources(layers: Sequence[Layer]) -> list[str]:
    return [*dict.fromkeys(name for layer in layers for name in (*layer.sources, layer.tensor))]


def _losses(model: LayeredModel, judged: Judged, *, skips_faults: bool = False) -> Iterator[LayerLoss]:
    for name, layer in model.layers(judged.cuts).items():
        if (error := judged.errors.get(name)) and error.rel_rms and not (skips_faults and error.fails):
            node = model.main_node(layer)
            yield LayerLoss(node=node.name or node.output[0], op_type=node.op_type, rel_rms=error.rel_rms)


class _Tally:
    """Gathers the results of one backend's trials."""

    def __init__(self) -> None:
        self.layers = 0
        self.checked: set[tuple[int, str]] = set()
        self.errors: dict[str, LayerError] = {}
        self.failures: dict[str, Failure] = {}
        self.losses: list[LayerLoss] = []
        self.skipped: str | None = None

    def add(self, subject: Subject, judged: Judged, index: int, gain: float) -> None:
        reference = subject.reference
        usual, layers = reference.layers(reference.boundaries), reference.layers(judged.cuts)
        for name, error in judged.errors.items():
            # A layer that had to be joined with the one before it has not had its own inputs.
            if name in usual and judged.cuts.keys() >= {*usual[name].sources}:
                self.checked.add((id(subject), name))
            if name not in self.failures and error.excess >= self.errors.get(name, error).excess:
                self.errors[name] = error
                if error.fails:
                    self.failures[name] = Failure(subject, layers[name], judged, index, gain)


class LayerChecker(contextlib.ExitStack):
    def __init__(
        self, workload: Workload, runs: Mapping[str, BackendRun], meter: NoiseMeter, graphs: InnerGraphs | None = None
    ) -> None:
        """`runs` are keyed by label. `graphs` is given if the backends do not simply call the model."""
        super().__init__()
        self._workload, self._runs, self._meter = workload, runs, meter
        self._graphs = graphs and functools.cache(graphs)
        self._opened: dict[object, LayeredModel] = {}
        self._found: dict[object, LayerFindings] = {}
        # This holds each backend's first failing layer, narrowed down as far as that was possible.
        self.failures: dict[str, Failure] = {}

    def findings(self, label: str, differing_set: int | None, is_in_doubt: bool) -> LayerFindings:
        """Checks a backend's layers. Its outputs differ on `differing_set`, or may hide a fault if it `is_in_doubt`."""
        if (key := (label, differing_set, is_in_doubt)) not in self._found:
            self._found[key] = self._findings(self._runs[label], differing_set, is_in_doubt)
        return self._found[key]

    def _findings(self, run: BackendRun, differing_set: int | None, is_in_doubt: bool) -> LayerFindings:
        if not run.is_running:
            return not_checked("it has failed")
        if not run.model.files or (run.opener.artifact.format != "onnx" and not is_in_doubt):
            return not_checked("it runs a model in its own format")
        if run.precision == "quantized":
            return not_checked("it quantizes the model itself")
        usual = self._usual_sets(run)
        found = self._checked(run, usual)
        if differing_set not in (None, self._workload.large_set, 0) and not (found.record.faults or self._graphs):
            assert differing_set is not None
            again = self._checked(run, [differing_set])
            return again if again.record.faults else found
        return found

    def _usual_sets(self, run: BackendRun) -> list[int]:
        """Returns the first input set, and the widest or last one that the same program takes.

        In a lower precision, the outputs would hide a fault on the sets between those, so some of them are added.
        """
        workload = self._workload
        first, rewrite = workload.input_sets[0], run.opener.rewrite
        answered = {answer.input_set for answer in run.answers}
        alike = [
            index
            for index in (*range(workload.given_sets), workload.wide_set)
            if index is not None and index in answered and shape_key(workload.input_sets[index]) == shape_key(first)
            if not rewrite or rewrite.fixed(workload.input_sets[index]) == rewrite.fixed(first)
        ]
        is_narrow = coarsest(run.precision, arithmetic_of(run.model)) != "float32"
        return [0, *(alike[1 : _MOST_SETS - 1] if is_narrow else []), *alike[-1:]]

    def _layered(self, model: Model, inputs: Tensors) -> LayeredModel:
        if (key := (model.files, model.extra_files, str(model.settings), shape_key(inputs))) not in self._opened:
            shapes = {name: array.shape for name, array in inputs.items()}
            folder = self.enter_context(scratch_folder())
            self._opened[key] = LayeredModel(model, shapes, scores_of(model).values(), folder)
        return self._opened[key]

    def _subjects(self, run: BackendRun, indices: Sequence[int]) -> Iterator[Subject]:
        workload = self._workload
        rounding = Rounding(run.precision, sums_in_half(run.engine))
        check = workload.spec.check
        covers_all = None in check.tolerances or check.tolerances.keys() >= {*workload.model.outputs}
        tolerance = max(check.tolerances.values()) if covers_all else 0
        judge = functools.partial(
            LayerJudge, self._meter, rounding=rounding, tolerance=tolerance, unordered=check.unordered
        )
        if self._graphs:
            for graph, inputs in self._graphs():
                layered = self._layered(graph, inputs)
                yield Subject(run, layered, judge(layered), {0: inputs})
            return
        sets = {index: run.opener.as_run(workload.input_sets[index]) for index in indices}
        inputs = sets[indices[0]]
        model = workload.model_for(run.label, indices[0])
        labels = [*([""] if workload.expected else []), *self._runs]
        models = [one for label in labels if (one := workload.model_for(label, indices[0])).files]
        peer = next(one for one in models if are_alike(one, model))
        own = self._layered(run.opener.running_model(inputs), inputs)
        reference = own if peer.files == model.files else self._layered(peer, inputs)
        finest = min(models, key=coarseness)
        original = self._layered(finest, inputs) if coarseness(finest) < coarseness(model) else None
        unscaled = {*reference.scaled} - {*own.scaled} if len(own.scaled) != len(reference.scaled) else set()
        # Two conversions to float16 may each keep other nodes in float32.
        is_half = reference is not own and arithmetic_of(model) == "float16"
        rounding = replace(rounding, precision=rounding.precision or ("float16" if is_half else ""))
        yield Subject(run, own, judge(reference, rounding=rounding, unscaled=unscaled), sets, original)

    def _checked(self, run: BackendRun, indices: Sequence[int]) -> LayerFindings:
        tally, scores = _Tally(), set[str]()
        try:
            for subject in self._subjects(run, indices):
                tally.layers += len(subject.reference.boundaries)
                scores.update(scores_of(subject.reference.model).values())
                self._check(subject, tally)
        except BackendFailure as failure:
            tally.skipped = failure.message
        failures = [*tally.failures.values()][:_MOST_FAULTS]
        faults = [failure.record() for failure in failures]
        if failures:
            self.failures[run.label] = narrowed = self._narrowed(failures[0])
            faults[0] = narrowed.record().model_copy(update={"tensor": faults[0].tensor, "excess": faults[0].excess})
        record = LayerCheck(layers=tally.layers, checked=len(tally.checked), skipped=tally.skipped, faults=faults)
        record.of_export = run.opener.artifact.format != "onnx"
        worst = max(tally.errors.values(), key=lambda error: (error.excess, error.rel_rms), default=RIGHT)
        record.excess, record.rel_rms = worst.excess, worst.rel_rms
        losses = sorted(tally.losses, key=lambda loss: -loss.rel_rms)[:_MOST_LOSSES]
        return LayerFindings(
            record, tally.errors, losses, has_scores=bool(scores) and tally.errors.keys() >= scores and not faults
        )

    def _check(self, subject: Subject, tally: _Tally) -> None:
        own, reference = subject.own, subject.reference
        cuts: Collection[str] = {*own.boundaries, *filter(own.is_inner, reference.boundaries)}
        wanted = [name for name in reference.boundaries if not own.is_inner(name)]
        # With a tolerance, the user has said that two files may differ, and by how much at their ends.
        if subject.judge.tolerance and own is not reference:
            cuts, wanted = {*filter(own.is_inner, own.model.outputs), *scores_of(own.model).values()}, []
        layers = [layer for layer in own.layers(cuts).values() if own.bytes_of([layer]) <= _LAYER_BYTES]
        if len(layers) < len(own.layers(cuts)):
            tally.skipped = "their tensors are too large to hold"
        parts = [*own.parts(layers, _COPY_BYTES)]
        for number in _spread(parts):
            trial = Trial(subject.judge, own, [layer.tensor for layer in parts[number]], wanted)
            with showing(subject.run, own, _ends_and_sources(parts[number])) as show:
                for index, gain in subject.trials:
                    shown = show(subject.inputs(index, gain), index)
                    judged = trial.judged(shown)
                    tally.add(subject, judged, index, gain)
                    if (index, gain) == subject.trials[0]:
                        tally.losses += self._losses(subject, trial, shown, judged)
        if len(parts) > _MOST_COPIES:
            tally.skipped = "the model's tensors are too many to hold"

    def _losses(self, subject: Subject, trial: Trial, shown: Shown, judged: Judged) -> Iterator[LayerLoss]:
        if subject.original:
            with contextlib.suppress(BackendFailure):  # The figure for the whole model stands without them.
                yield from _losses(subject.original, trial.against_original(subject.original, shown))
        elif subject.run.precision:
            yield from _losses(subject.reference, judged, skips_faults=True)

    def _narrowed(self, failure: Failure) -> Failure:
        """Returns the one node that fails when every tensor of the layer is shown, or else the layer itself."""
        subject, layer = failure.subject, failure.own_layer
        own, reference = subject.own, subject.reference
        inner = own.tensors_in(layer)
        fine = [one for name, one in own.layers([*layer.sources, *inner]).items() if name in inner]
        if failure.record().nodes == 1 or own.bytes_of(fine) > _COPY_BYTES:
            return failure
        wanted = [name for name in reference.tensors_in(failure.layer) if not own.is_inner(name)]
        sure = {name: failure.judged.cuts[name] for name in (*failure.layer.sources, failure.layer.tensor)}
        trial = Trial(subject.judge, own, inner, wanted, sure)
        with contextlib.suppress(BackendFailure), showing(subject.run, own, [*layer.sources, *inner]) as show:
            judged = trial.judged(show(subject.inputs(failure.input_set, failure.gain), failure.input_set))
            name = max(judged.errors, key=lambda one: judged.errors[one].excess, default=None)
            if name and judged.errors[name].fails:
                return replace(failure, layer=reference.layers(judged.cuts)[name], judged=judged)
        return failure
