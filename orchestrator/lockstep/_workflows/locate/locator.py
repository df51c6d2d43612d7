"""Turns a run of the whole model on two backends into a `Location`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lockstep._base.diagnostics import Finding, Note
from lockstep._base.text import listed
from lockstep._check.answers import Answer
from lockstep._check.compare import Comparison
from lockstep._check.cross_check import Split
from lockstep._check.pairs import PairChecker
from lockstep._engines.backends import Backend
from lockstep._render.sentences import add
from lockstep._render.wording import node_title
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.location import ErrorPoint, Location, Node, NodeErrors
from lockstep._schema.report import Result
from lockstep._workflows.locate import tracing
from lockstep._workflows.locate.differences import DifferenceSearch
from lockstep._workflows.locate.failing_layers import FailingLayer, KnownFault
from lockstep._workflows.locate.failures import FailureSearch
from lockstep._workflows.locate.search import Culprit, Search
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_MOST_NODES_NAMED = 4
_DID_NOT_REPEAT = "that did not repeat in new processes: it may depend on chance, or on earlier runs"
_VERBS = {"unsupported": "refuses", "error": "raises an error on", "crashed": "crashes on", "timeout": "times out on"}


def _point(comparisons: Sequence[Comparison]) -> ErrorPoint | None:
    if not comparisons:
        return None
    worst = max(comparisons, key=lambda one: (bool(one.difference), one.rel_rms or 0))
    return ErrorPoint(rel_rms=worst.rel_rms, differs=bool(worst.difference))


def failing_set(workload: Workload, backend_run: BackendRun) -> int:
    answered = {answer.input_set for answer in backend_run.answers}
    answered.update(backend_run.answers.skipped_sets)
    return next((index for index in range(len(workload.input_sets)) if index not in answered), 0)


def furthest_apart(
    workload: Workload, backend_runs: Sequence[BackendRun], split: Split | None
) -> tuple[int, dict[str, Tensors]]:
    """Returns the input set on which the two differ most, and their outputs for it.

    Where the cross-check has found a mismatch, it is that one's, since rounding may explain a larger difference.
    """
    first, second = backend_runs
    checker = PairChecker(workload, None, {one.label: one.precision for one in backend_runs})

    def distance(pair: tuple[Answer, Answer]) -> tuple[bool, int, float]:
        verdicts = checker.check({first.label: [pair[0]], second.label: [pair[1]]}, second.label, first.label)
        found = [verdict.comparison for verdict in verdicts.values()]
        is_split = bool(split and split.input_set == pair[0].input_set)
        return is_split, sum(bool(one.difference) for one in found), max(one.rel_rms or 0 for one in found)

    pairs = ((a, b) for a in first.answers for b in second.answers if a.input_set == b.input_set)
    ours, theirs = max(pairs, key=distance)
    return ours.input_set, {first.label: ours.outputs, second.label: theirs.outputs}


class Locator:
    """Runs a search, and fills in `found` as it goes."""

    def __init__(self, found: Location, runner: SubgraphRunner, results: Sequence[Result]) -> None:
        self._found, self._runner, self._results = found, runner, results
        self._topology, self._inputs = runner.topology, runner.workload.input_sets[0]

    def failure(self, position: int) -> tuple[Search, Culprit] | None:
        """Narrows down the failure of the backend at that position."""
        runner, result = self._runner, self._results[position]
        search = FailureSearch(runner, self._inputs, runner.backends[position], result)
        fails = f"{result.label} {_VERBS[result.status]}"
        if not (culprit := search.find()):
            self._found.summary = f"{fails} the model, but {_DID_NOT_REPEAT}"
            return None
        self._record(culprit, f"{fails} {self._named(culprit)}")
        if (other := self._results[1 - position]).status != "ok":
            add(self._found, Note.FAILS_TOO.of(other.label, verb=_VERBS[other.status]))
        return search, culprit

    def difference(self, whole: Mapping[str, Tensors], *, differs: bool) -> tuple[Search, Culprit] | None:
        found, runner = self._found, self._runner
        pair = listed(found.backends)
        traces = ((b, tracing.trace(runner, b, self._topology.order, self._inputs)) for b in runner.backends)
        source, values = next(((b, values) for b, values in traces if values is not None), (runner.backends[0], None))
        found.summary = f"{pair} agree on the model's outputs"
        if values is None:
            if differs:
                found.summary = f"{pair} differ, but neither can give the model's inner tensors: try another backend"
            return None
        if source is not runner.backends[0]:
            add(found, Note.OTHERS_TENSORS.of(found.backends[0], other=source.label))
        search = DifferenceSearch(runner, values, source)
        culprit = search.find(whole) if differs else None
        self._record_errors(search)
        inside = culprit.subgraph.nodes if culprit else ()
        found.other_nodes = [self._node(index) for index in search.faulty_alone if index not in inside]
        if culprit:
            self._record(culprit, self._summary(culprit, search.suspect))
        elif differs:
            found.summary = f"{pair} differ, but {_DID_NOT_REPEAT}"
        return (search, culprit) if culprit else None

    def known(self, layer: FailingLayer) -> tuple[Search, Culprit] | None:
        """Records the layer that the cross-check has found at fault."""
        runner = self._runner
        if not (subgraph := layer.subgraph(runner.extractor)):
            return None
        culprit = Culprit(subgraph, True, "operator" if layer.failure.record().nodes == 1 else "group")
        suspect = next(backend for backend in runner.backends if backend.label == layer.label)
        parting = f"{listed(self._found.backends)} part at {self._named(culprit)}"
        self._record(culprit, f"{parting}: given its own inputs, {layer.label} is off by more than rounding there")
        return KnownFault(runner, layer.values, suspect), culprit

    def _node(self, index: int) -> Node:
        node = self._topology.nodes[index]
        return Node(index=index, name=node.name, op_type=node.op_type, outputs=[name for name in node.output if name])

    def _named(self, culprit: Culprit) -> str:
        titles = [node_title(self._node(index)) for index in culprit.subgraph.nodes]
        if len(titles) > _MOST_NODES_NAMED:
            return f"{len(titles)} nodes, from {titles[0]} to {titles[-1]}"
        return f"node{'s' if len(titles) > 1 else ''} {listed(titles)}"

    def _summary(self, culprit: Culprit, suspect: Backend) -> str:
        parting = f"{listed(self._found.backends)} part at {self._named(culprit)}"
        if culprit.cause == "operator":
            return f"{parting}: given the same inputs, this operator differs"
        if culprit.cause == "fusion":
            evidence = "with their inner tensors as outputs, they agree"
            return f"{parting}, only when {suspect.label} may fuse them: {evidence}"
        if culprit.cause == "rounding":
            return f"no operator is at fault: rounding error grows past the tolerance at {self._named(culprit)}"
        if culprit.origin is None:
            return f"{parting}, which differ only together, and by more than rounding explains"
        origin = node_title(self._node(culprit.origin))
        if culprit.cause == "ties":
            return f"no operator is at fault: values tie in {origin}, and the backends pick other indices among them"
        if culprit.cause == "overflow":
            remark = "which an engine that keeps wider values between nodes avoids"
            return f"{parting}: {origin} overflows float16, {remark}"
        return f"{parting}: the error starts at {origin}, beyond rounding, and grows"

    def _record(self, culprit: Culprit, summary: str) -> None:
        found = self._found
        found.nodes, found.cause, found.summary = [*map(self._node, culprit.subgraph.nodes)], culprit.cause, summary
        found.diagnostics = [one for one in found.diagnostics if one.kind != Finding.LOCATED]
        add(found, Finding.LOCATED.of(*found.backends, summary=summary))
        if not culprit.is_smallest:
            add(found, Note.SEARCH_CUT_SHORT.of())

    def _record_errors(self, search: DifferenceSearch) -> None:
        def of(index: int, errors: Mapping[str, Comparison]) -> ErrorPoint | None:
            return _point([errors[name] for name in self._topology.nodes[index].output if name in errors])

        runner = self._runner
        workload = replace(runner.workload, spec=runner.workload.spec.updated(tolerances=runner.tolerances))
        checker = PairChecker(workload, None, {"": runner.precision})
        self._found.tolerance, _ = max(checker.tolerance(name, "") for name in workload.model.outputs)
        for index in self._topology.order:
            points = {"carried": of(index, search.carried), "own": of(index, search.own)}
            points["fused"] = _point([search.fused[index]] if index in search.fused else [])
            if any(points.values()):
                node = self._topology.nodes[index]
                self._found.errors.append(NodeErrors(index=index, name=node.name, op_type=node.op_type, **points))
        if not search.carried or not search.own:
            add(self._found, Note.PLOT_INCOMPLETE.of())
