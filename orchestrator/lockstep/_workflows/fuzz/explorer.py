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
from lockstep._fuzz.traits import suspects, traits
from lockstep._schema.fuzzing import Cause, FuzzFinding
from lockstep._workflows.fuzz.bench import Bench
from lockstep._workflows.fuzz.owners import blame
from lockstep._workflows.fuzz.reproducers import model_text, reproducer

_MOST_FAULTS = 4
_MOST_CAUSES_TRIED = 3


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
    # These were known when the graph showed them.
    causes: list[Cause] = field(default_factory=list)
    discoveries: list[Discovery] = field(default_factory=list)
    unrepeated: int = 0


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
        if sum(not isinstance(one, BackendFailure) for one in outcomes.values()) > 1:
            self._result.compared.update(sample.operators)
        faults = (fault_of(label, sample, outcomes, oracle) for label in bench.labels)
        return [node for fault in faults if fault for node in self._explain(sample, fault)]

    def _causes(self) -> list[Cause]:
        return [*self._known(), *(one.finding.cause for one in self._result.discoveries)]

    def _recognised(self, sample: Sample, fault: Fault) -> list[Node]:
        """Returns the nodes at which the graph has a known fault. They must show it without the others."""
        causes = (one for one in self._causes() if fault.label in one.backends and one.kind == fault.kind)
        possible = [(one, nodes) for one in causes if (nodes := suspects(sample, one, fault.symptom))]
        possible.sort(key=lambda pair: (pair[0].symptom != fault.symptom, -len(pair[0].conditions)))
        for cause, nodes in possible[:_MOST_CAUSES_TRIED]:
            is_told = len(nodes) == len(sample.nodes) or (fault.kind == "refusal" and fault.symptom == cause.symptom)
            shown = fault if is_told else self._bench.fault(fault.label, sample.keeping(nodes))
            if shown and (shown.kind, shown.symptom) == (cause.kind, cause.symptom):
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
        self._confirm(reducer, cause)
        return nodes

    def _cause_of(self, reducer: Reducer) -> Cause:
        sample, fault = reducer.sample, reducer.fault
        found = traits(sample, sample.nodes)
        conditions = sorted(found - {"integers"} if "large integers" in found else found)
        return Cause(
            backends=[x for x in self._bench.labels if x == fault.label or (x == fault.witness and not fault.is_sided)],
            kind=fault.kind,
            symptom=fault.symptom,
            operators=[] if reducer.is_general and conditions else sorted(sample.operators),
            conditions=conditions,
        )

    def _confirm(self, reducer: Reducer, cause: Cause) -> None:
        """A fault counts only if a new process shows it, since an earlier graph may have damaged this one."""
        bench, sample, label = self._bench, reducer.sample, reducer.fault.label
        bench.restart(label)
        outcome: Outcome = bench.run(label, sample, is_patient=True)
        if not (fault := bench.fault(label, sample, outcome)) or fault.kind != cause.kind:
            # A graph that was merely slow is no fault at all.
            self._result.unrepeated += cause.kind != "hang"
            return
        blamed = blame(bench, fault, sample)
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
            is_on_the_first_too=label == bench.labels[0] or self._fails_on_the_first(fault, sample),
        )
        self._result.discoveries.append(Discovery(finding, reproducer(bench, fault, sample, outcome, blamed.owner)))

    def _fails_on_the_first(self, fault: Fault, sample: Sample) -> bool:
        """A refusal does not excuse a wrong result or a crash, and neither does a result that only may be wrong."""
        if fault.witness == self._bench.labels[0]:
            return False
        first = self._bench.fault(self._bench.labels[0], sample)
        return bool(first and first.is_sided and first.kind in (fault.kind, "wrong"))
