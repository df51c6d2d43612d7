"""Compares every output of two backends, on every input set."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from lockstep._check.compare import Comparison, compare
from lockstep._check.rows import reordered_like
from lockstep._check.ties import only_ties_differ, ranking_behind
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array

TOLERANCES = {"float32": 1e-4, "TF32": 1e-2, "float16": 1e-2, "quantized": 5e-2}


@dataclass(frozen=True)
class Answer:
    """Holds one run's outputs."""

    input_set: int
    outputs: Mapping[str, Array]


@dataclass(frozen=True)
class OutputVerdict:
    comparison: Comparison
    tolerance: float
    tolerance_reason: str
    # This says what was let pass, or not looked at.
    note: str | None = None
    checked: bool = True


# A probe gives an inner tensor's values for an input set, or None if no backend can.
Probe = Callable[[str, int], Array | None]


class PairChecker:
    def __init__(self, workload: Workload, probe: Probe, using_tf32: Collection[str] = ()) -> None:
        self._using_tf32 = using_tf32
        self._workload = workload
        self._probe = probe

    def check(self, answers: Mapping[str, list[Answer]], label: str, reference: str) -> dict[str, OutputVerdict]:
        """Returns each output's worst verdict over the input sets."""
        pairs = [(a, b) for a in answers[label] for b in answers[reference] if a.input_set == b.input_set]
        names = dict.fromkeys([*self._workload.model.outputs, *pairs[0][1].outputs, *pairs[0][0].outputs])
        verdicts = {}
        for name in names:
            verdicts[name] = max(
                (self._check_output(name, *pair, *self.tolerance(name, label, reference)) for pair in pairs),
                key=lambda v: (v.comparison.difference is not None, v.note is not None, v.comparison.rel_rms or 0),
            )
        return verdicts

    def tolerance(self, name: str, *labels: str) -> tuple[float, str]:
        given = self._workload.spec.check.tolerances
        if name in given or None in given:
            return given[name if name in given else None], "given"
        precisions = [self._workload.model_for(label).graph.precision for label in labels]
        precisions += ["TF32" for label in labels if label in self._using_tf32]
        precision = max(precisions, key=TOLERANCES.__getitem__)
        return TOLERANCES[precision], precision

    def _check_output(self, name: str, ours: Answer, theirs: Answer, tolerance: float, reason: str) -> OutputVerdict:
        if name not in ours.outputs or name not in theirs.outputs:
            return OutputVerdict(Comparison("only one of the two has it"), tolerance, reason)
        output, reference = ours.outputs[name], theirs.outputs[name]
        comparison = compare(output, reference, tolerance)
        verdict = OutputVerdict(comparison, tolerance, reason)
        is_alike = output.shape == reference.shape and output.dtype == reference.dtype
        is_random = name in self._workload.model.graph.random_tensors
        if is_random and output.dtype == reference.dtype and output.ndim == reference.ndim:
            note = "it is random, so it was not checked"
            return replace(verdict, comparison=Comparison(None), note=note, checked=False)
        if comparison.difference is None or not is_alike:
            return verdict
        if ranking := ranking_behind(self._workload.model, name):
            values = theirs.outputs.get(ranking.values)
            values = self._probe(ranking.values, ours.input_set) if values is None else values
            # A tolerance that the user gave for the indices says nothing of the values behind them.
            closeness = TOLERANCES[self._workload.model.graph.precision] if reason == "given" else tolerance
            if values is not None and only_ties_differ(output, reference, values, ranking.axis, closeness):
                note = "indices differ only where values tie"
                return replace(verdict, comparison=Comparison(None, 0.0, 0.0), note=note)
        # Reordering takes several copies.
        is_tried = name in self._workload.spec.check.unordered or output.nbytes < LARGE_BYTES
        reordered = compare(reordered_like(output, reference), reference, tolerance) if is_tried else comparison
        if reordered.difference is None and name in self._workload.spec.check.unordered:
            return replace(verdict, comparison=reordered, note="its rows come in another order")
        difference = comparison.difference
        if reordered.difference is None:
            difference = f"it has the same rows in another order (--unordered accepts that); {difference}"
        if len(self._workload.input_sets) > 1:
            title = "".join(self._workload.titles[ours.input_set :][:1])
            difference += f" ({title or f'input set {ours.input_set + 1}'})"
        return replace(verdict, comparison=replace(comparison, difference=difference))
