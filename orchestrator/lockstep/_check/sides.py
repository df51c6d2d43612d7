"""Says what is known of each backend on its own: whether its layers are right, and its outputs those of its model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from lockstep._check.answers import Answer, ExtraRuns, OutputVerdict
from lockstep._check.layers.findings import LayerFindings, own_faults
from lockstep._check.pairs import PairChecker
from lockstep._check.precisions import ORDER, are_alike, coarseness, coarsest
from lockstep._engines.discovery import plain_engine
from lockstep._schema.outputs import LayerCheck, LayerFault
from lockstep._workload.workload import Workload

# These are keyed by the pair of labels, and then by output.
Verdicts = Mapping[tuple[str, str], Mapping[str, OutputVerdict]]
# This checks the layers of the backend with that label. It is told an input set on which its outputs differ, and
# whether they could hide a fault.
CheckLayers = Callable[[str, int | None, bool], LayerFindings]


def _differing(verdicts: Mapping[str, OutputVerdict] | None) -> dict[str, OutputVerdict]:
    return {name: verdict for name, verdict in (verdicts or {}).items() if verdict.comparison.difference}


def fault_text(fault: LayerFault, label: str, workload: Workload) -> str:
    node = f"node {fault.node!r} ({fault.op_type})"
    what = node if fault.nodes == 1 else f"the layer of {fault.nodes} nodes around {node}"
    title = "".join(workload.titles[fault.input_set :][:1]) or f"input set {fault.input_set + 1}"
    gain = f", with the inputs of norms scaled by 1/{1 / fault.gain:g}" if fault.gain != 1 else ""
    error = f"{label} is off by a rel_rms of {fault.rel_rms:.2g}, worst {fault.worst}"
    return f"{what}: given its own inputs, {error} ({title}{gain})"


class Sides:
    def __init__(
        self,
        workload: Workload,
        answers: Mapping[str, list[Answer]],
        precisions: Mapping[str, str],
        engines: Mapping[str, str],
        verdicts: Verdicts,
        extra: ExtraRuns,
        check_layers: CheckLayers | None,
    ) -> None:
        """`precisions` and `engines` have a key for each backend, and none for the expected outputs."""
        self._workload, self._answers, self._precisions = workload, answers, precisions
        self._verdicts, self._extra = verdicts, extra
        self._engines = engines
        self.against_plain = functools.cache(self._against_plain)
        self.layers: dict[str, LayerFindings] = {}
        for label in (label for label in answers if label in precisions and verdicts) if check_layers else ():
            assert check_layers
            pairs = [pair for pair in verdicts if label in pair]
            sets = (verdict.input_set for pair in pairs for verdict in _differing(verdicts[pair]).values())
            is_in_doubt = any(label in self.hiding(pair, name) for pair in pairs for name in verdicts[pair])
            self.layers[label] = check_layers(label, min(sets, default=None), is_in_doubt)

    def layers_of(self, label: str) -> LayerFindings:
        return self.layers.get(label, LayerFindings(LayerCheck()))

    def precision(self, label: str) -> str:
        return coarsest(
            self._precisions.get(label, ""), *(ORDER[x] for x in coarseness(self._workload.model_for(label)))
        )

    def _against_plain(self, label: str) -> Mapping[str, OutputVerdict] | None:
        """Compares a side's outputs with those of its own model on the plain engine, if that can be done."""
        workload, plain = self._workload, f"{plain_engine().name} with no optimisation"
        own = workload.model_for(label)
        if self._precisions.get(label) == "quantized" or not (own.files or are_alike(own, workload.model)):
            return None
        others = {**workload.other_models, **({plain: own} if own.files and label in workload.other_models else {})}
        workload = replace(workload, other_models=others, spec=workload.spec.updated(tolerances={}))
        indices = dict.fromkeys(x.input_set for x in self._answers[label] if x.input_set != workload.large_set)
        runs = {
            index: self._extra.plain(workload.model_for(plain, index), workload.input_sets[index]) for index in indices
        }
        if not (wanted := [Answer(index, outputs) for index, outputs in runs.items() if outputs]):
            return None
        checker = PairChecker(workload, self._extra, self._precisions, engines=self._engines)
        return checker.check({plain: wanted, label: self._answers[label]}, label, plain)

    def _is_like_plain(self, label: str) -> bool:
        found = self.against_plain(label)
        return found is None or not _differing(found)

    def _judged_alone(self, pair: tuple[str, str]) -> list[str]:
        """Names the backends whose outputs the pair's comparison only measures, and which no other pair checks."""
        if not any(x.is_only_measured and x.tolerance_reason != "given" for x in self._verdicts[pair].values()):
            return []
        judging = (
            other for other, found in self._verdicts.items() if not any(x.is_only_measured for x in found.values())
        )
        judged = {label for other in judging for label in other}
        return [label for label in pair if label in self._precisions and label not in judged]

    def noise_in(self, pair: tuple[str, str], output: str) -> float | None:
        """Returns the size of what passes as rounding in an output of this pair, if a bug could hide in that."""
        verdict = self._verdicts[pair][output]
        own = [self.against_plain(label) for label in self._judged_alone(pair)]
        if verdict.is_only_measured and None not in own:
            return max(filter(None, (x[output].large_noise for x in own if x and output in x)), default=None)
        return verdict.large_noise

    def hiding(self, pair: tuple[str, str], output: str) -> list[str]:
        """Names the backends of a pair whose faults this output could hide."""
        verdict = self._verdicts[pair][output]
        backends = [label for label in pair if label in self._precisions]
        if verdict.comparison.difference or not (verdict.saturated or self.noise_in(pair, output)):
            return []
        lowest = coarsest(*map(self.precision, pair))
        return [label for label in backends if verdict.saturated or self.precision(label) == lowest]

    def differences(self, pair: tuple[str, str]) -> Sequence[str]:
        """Says where one of the two computes a layer, or its own model, wrongly and the other does not."""
        found = []
        for label, other in (pair[::-1], pair):
            is_right = functools.partial(self._is_like_plain, other)
            faults = own_faults(self.layers_of(label), self.layers_of(other), is_right)
            found += [fault_text(fault, label, self._workload) for fault in faults[:1]]
            wrong = _differing(self.against_plain(label)) if label in self._judged_alone(pair) else {}
            for name, verdict in wrong.items() if wrong and is_right() else ():
                plain = f"what {plain_engine().name} makes of the same file with no optimisation"
                found.append(f"output {name!r}: {label} differs from {plain}: {verdict.comparison.difference}")
        return found
