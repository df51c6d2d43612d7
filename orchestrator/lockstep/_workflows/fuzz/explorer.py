"""Follows one graph to its end: each fault is explained, its nodes are cut out, and the rest is run again."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lockstep._base.cache import fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._fuzz.faults import Fault, Outcome, fault_of
from lockstep._fuzz.generator import NoGraph, generate
from lockstep._fuzz.oracle import Oracle
from lockstep._fuzz.reduction import Reducer
from lockstep._fuzz.sample import Node, Sample
from lockstep._fuzz.traits import conditions_of, suspects
from lockstep._schema.fuzzing import Cause, FuzzFinding, Unrepeated
from lockstep._workflows.fuzz.bench import Bench
from lockstep._workflows.fuzz.owners import blame
from lockstep._workflows.fuzz.reproducers import model_text, reproducer

_MOST_FAULTS = 4
_MOST_CAUSES_TRIED = 3
# A fault may depend on what happens to be in memory.
_MOST_NEW_PROCESSES = 3


@dataclass(frozen=True)
class Discovery:
    finding: FuzzFinding
    files: dict[str, bytes]


@dataclass
class GraphResult:
    number: int
    opset: int = 0
    operators: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)
    # Two backends gave results for these operators.
    compared: set[str] = field(default_factory=set)
    # These are the labels of the backends that were compared.
    backends: set[str] = field(default_factory=set)
    # These were known when the graph showed them.
    causes: list[Cause] = field(default_factory=list)
    discoveries: list[Discovery] = field(default_factory=list)
    unrepeated: list[Unrepeated] = field(default_factory=list)


class Explorer:
    def __init__(self, bench: Bench, number: int, known: Callable[[], Sequence[Cause]]) -> None:
        self._bench, self._known, self._result = bench, known, GraphResult(number)

    def explore(self) -> GraphResult:
        bench, result = self._bench, self._result
        with contextlib.suppress(NoGraph):
            sample = generate(bench.plan.seed, result.number, bench.plan.focus)
            result.opset, result.operators = sample.opset, set(sample.operators)
            result.dtypes = {array.dtype.name for array in sample.values.values()}
            for _ in range(_MOST_FAULTS):
                if not (nodes := self._faulty_nodes(sample)) or not (sample := sample.without(nodes)).nodes:
                    break
        return result

    def _faulty_nodes(self, sample: Sample) -> list[Node]:
        bench, oracle = self._bench, Oracle(sample)
        outcomes = bench.run_all(sample, bench.labels)
        if len(ran := [label for label, one in outcomes.items() if not isinstance(one, BackendFailure)]) > 1:
            self._result.backends.update(ran)
            self._result.compared.update(sample.operators)
        faults = (fault_of(label, sample, outcomes, oracle) for label in bench.labels)
        return [node for fault in faults if fault for node in self._explain(sample, fault)]

    def _causes(self) -> list[Cause]:
        return [*self._known(), *(one.finding.cause for one in self._result.discoveries)]

    def _recognised(self, sample: Sample, fault: Fault) -> list[Node]:
        """Returns the nodes at which the graph has a known fault. They must show it without the others."""
        causes = (one for one in self._causes() if fault.label in one.backends and one.kind == fault.kind)
        possible = [(one, nodes) for one in causes if (nodes := suspects(sample, one))]
        possible.sort(key=lambda pair: (pair[0].symptom != fault.symptom, -len(pair[0].conditions)))
        for cause, nodes in possible[:_MOST_CAUSES_TRIED]:
            is_told = len(nodes) == len(sample.nodes) or (fault.kind == "refusal" and fault.symptom == cause.symptom)
            part = sample.keeping(nodes)
            shown = fault if is_told else self._bench.fault(fault.label, part)
            if not shown or (shown.kind, shown.symptom) != (cause.kind, cause.symptom):
                continue
            if cause.is_regression or not self._is_regression(shown, part):
                self._result.causes.append(cause)
                return nodes
        return []

    def _explain(self, sample: Sample, fault: Fault) -> list[Node]:
        """Returns the nodes at fault, or none if the fault does not show again."""
        if nodes := self._recognised(sample, fault):
            return nodes
        bench = self._bench
        reducer = Reducer(sample, fault, lambda candidate: bench.fault(fault.label, candidate))
        reducer.drop_nodes()
        nodes = [*reducer.sample.nodes]
        if len(nodes) < len(sample.nodes) and self._recognised(reducer.sample, reducer.fault):
            return nodes
        reducer.simplify()
        cause = self._cause_of(reducer)
        if covering := next((one for one in self._causes() if one.covers(cause)), None):
            self._result.causes.append(covering)
            return nodes
        reducer.shrink()
        self._confirm(reducer)
        return nodes

    def _is_regression(self, fault: Fault, sample: Sample) -> bool:
        first = self._bench.labels[0]
        if fault.label == first:
            return not fault.is_sided
        if fault.witness == first:
            return True
        its_own = self._bench.fault(first, sample)
        return not (its_own and its_own.kind == fault.kind and its_own.is_sided)

    def _cause_of(self, reducer: Reducer) -> Cause:
        sample, fault = reducer.sample, reducer.fault
        conditions = conditions_of(sample, fault.kind)
        return Cause(
            backends=[x for x in self._bench.labels if x == fault.label or (x == fault.witness and not fault.is_sided)],
            kind=fault.kind,
            symptom=fault.symptom,
            operators=[] if reducer.is_general and conditions else sample.operators,
            conditions=conditions,
            is_regression=self._is_regression(fault, sample),
        )

    def _confirm(self, reducer: Reducer) -> None:
        """A fault is a finding only if a new process shows it, since an earlier graph may have damaged this one."""
        bench, sample, seen = self._bench, reducer.sample, reducer.fault
        for _ in range(_MOST_NEW_PROCESSES):
            bench.restart(seen.label)
            outcome = bench.run(seen.label, sample, is_patient=True)
            if fault := bench.fault(seen.label, sample, outcome):
                reducer.fault = fault
                self._report(self._cause_of(reducer), fault, sample, outcome)
                return
            if seen.kind == "hang":  # It was merely slow.
                return
        self._result.unrepeated.append(
            Unrepeated(backend=seen.label, kind=seen.kind, graph=self._result.number, message=seen.message)
        )

    def _report(self, cause: Cause, fault: Fault, sample: Sample, outcome: Outcome) -> None:
        blamed = blame(self._bench, fault, sample)
        finding = FuzzFinding(
            id=f"{cause.kind}-{'-'.join(cause.operators[:3]) or 'any'}-{fingerprint(cause.model_dump())[:6]}".lower(),
            causes=[cause],
            message=fault.message,
            witness=fault.witness or None,
            owner=blamed.owner,
            evidence=blamed.evidence,
            model=model_text(sample),
            nodes=len(sample.nodes),
            graph=self._result.number,
        )
        files = reproducer(self._bench, fault, sample, outcome, blamed.owner)
        self._result.discoveries.append(Discovery(finding, files))
