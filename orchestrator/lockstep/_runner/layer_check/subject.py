"""Describes one graph whose layers are checked, and a layer of it that fails."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lockstep._check.layers.rule import LayerError
from lockstep._onnx.layered.gain import GAIN
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.layer_check.judge import LayerJudge
from lockstep._runner.layer_check.showing import showing
from lockstep._runner.layer_check.trial import Judged
from lockstep._schema.outputs import LayerFault
from lockstep_proto._tensors import Tensors

_SMALL_GAIN = 2.0**-6


@dataclass(frozen=True)
class Subject:
    """Describes one graph that a backend runs, and the model that it is judged by."""

    run: BackendRun
    own: LayeredModel
    judge: LayerJudge
    # These are keyed by input set.
    input_sets: Mapping[int, Tensors]
    # This is the same model in a higher precision, if the case has one.
    original: LayeredModel | None = None

    @property
    def reference(self) -> LayeredModel:
        return self.judge.model

    @property
    def trials(self) -> list[tuple[int, float]]:
        """Returns each input set with its gain. The last has a small one, if both models can take that."""
        own, theirs = self.own.scaled, self.reference.scaled
        has_gain = own and (len(own) == len(theirs) or {*own} <= {*theirs}) and not self.judge.tolerance
        *others, last = self.input_sets
        trials = [(index, 1.0) for index in others or [last]]
        return [*dict.fromkeys([*trials, (last, _SMALL_GAIN if has_gain else 1.0)])]

    def inputs(self, index: int, gain: float) -> Tensors:
        return {**self.input_sets[index], GAIN: np.full(1, gain, np.float32)}


@dataclass(frozen=True)
class Failure:
    """Holds a failing layer of the reference, with all that it takes to show it again."""

    subject: Subject
    layer: Layer
    judged: Judged
    input_set: int
    gain: float

    @property
    def error(self) -> LayerError:
        return self.judged.errors[self.layer.tensor]

    @property
    def own_layer(self) -> Layer:
        cuts = self.judged.cuts
        return self.subject.own.layers(cuts.values())[cuts[self.layer.tensor]]

    def values(self) -> Tensors:
        """Has the backend show what the layer reads and gives, under the reference's names."""
        subject, cuts = self.subject, self.judged.cuts
        inputs = subject.inputs(self.input_set, self.gain)
        names = [*self.layer.sources, self.layer.tensor]
        with showing(subject.run, subject.own, [*self.own_layer.sources, *map(cuts.__getitem__, names)]) as show:
            shown = show(inputs, self.input_set).fetch()
        return {**inputs, **shown, **{name: shown[cuts[name]] for name in names}}

    def record(self) -> LayerFault:
        reference = self.subject.reference
        node = reference.main_node(self.layer)
        inner = {reference.topology.maker[x] for x in reference.tensors_in(self.layer) if x not in reference.scaled}
        return LayerFault(
            tensor=self.layer.tensor,
            node=node.name or node.output[0],
            op_type=node.op_type,
            nodes=max(len(inner), 1),
            input_set=self.input_set,
            gain=self.gain,
            rel_rms=self.error.rel_rms,
            excess=self.error.excess,
            worst=self.error.worst,
        )
