"""Turns a layer that the cross-check has found at fault into a piece of the model, with the inputs that show it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import write_npz
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Extractor, Subgraph
from lockstep._onnx.layered.gain import unscaled_name
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._render import wording
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.follow_ups import rerun_command
from lockstep._runner.layer_check.checker import LayerChecker
from lockstep._runner.layer_check.subject import Failure
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._runtime.pool import ServicePool
from lockstep._schema.report import Case
from lockstep._workflows.locate.search import Search
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


@dataclass(frozen=True)
class FailingLayer:
    label: str
    failure: Failure
    # These are the backend's own values around the layer. A norm's input is as the gain has left it.
    values: Tensors

    def subgraph(self, extractor: Extractor, *, of_backend: bool = False) -> Subgraph | None:
        """Returns the layer's nodes in the reference, or in the backend's own file, unless they lie in a function."""
        subject = self.failure.subject
        model, layer = (subject.own, self.failure.own_layer) if of_backend else (subject.reference, self.failure.layer)
        makers = extractor.topology.maker
        if not makers.keys() >= {*_made_in(model, layer)}:
            return None
        nodes = [makers[name] for name in _made_in(model, layer)]
        return extractor.subgraph(nodes, [unscaled_name(layer.tensor)], self.values)


def _made_in(model: LayeredModel, layer: Layer) -> list[str]:
    return [name for name in model.tensors_in(layer) if name not in model.scaled]


class KnownFault(Search):
    """Stands for a search that the layer check has made already."""

    def shows_on(self, backend: Backend, subgraph: Subgraph) -> bool | None:
        return None


def failing_layer(
    workload: Workload, runs: Sequence[BackendRun], case: Case, services: ServicePool
) -> FailingLayer | None:
    """Returns the layer at which the case's two backends part, if one was found."""
    faulty = [result for result in case.results if result.layer_check and result.layer_check.faults]
    if not faulty or not any(pair.differences for pair in case.agreement):
        return None
    label, record = max(((x.label, x.layer_check) for x in faulty if x.layer_check), key=lambda one: one[1].excess)
    with contextlib.ExitStack() as stack, contextlib.suppress(BackendFailure, KeyError):
        meter = stack.enter_context(NoiseMeter(lambda: [(run.backend, run.client) for run in runs], services))
        checker = stack.enter_context(LayerChecker(workload, {run.label: run for run in runs}, meter))
        checker.findings(label, record.faults[0].input_set, True)
        values = (failure := checker.failures[label]).values()
        scaled = {unscaled_name(name): array for name, array in values.items() if unscaled_name(name) != name}
        return FailingLayer(label, failure, {**values, **scaled})
    return None


def save_both_files(layer: FailingLayer, workload: Workload, folder: Path) -> bool:
    """Saves the layer as each of two files has it, with the command that compares the two."""
    folder.mkdir(exist_ok=True)
    subject, shapes = layer.failure.subject, workload.shapes_of(workload.input_sets[layer.failure.input_set])
    for model, name in ((subject.own, "other.onnx"), (subject.reference, "model.onnx")):
        extractor = Extractor(model.model, shapes, workload.spec, with_dead_ends=False)
        if not (subgraph := layer.subgraph(extractor, of_backend=model is subject.own)):
            return False
        write_npz(folder / "inputs.npz", extractor.save(subgraph, layer.values, folder / name))
    files = {one.label: "other.onnx" if one.label == layer.label else "model.onnx" for one in workload.spec.backends}
    command = rerun_command(workload.spec.updated(expected=None, labels=None, metric=None, tolerances={}), files)
    (folder / "command.txt").write_text(wording.shell_line(command) + "\n", encoding="utf-8")
    return True
