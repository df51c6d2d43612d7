"""Makes a graph smaller and plainer for as long as it shows its fault."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx

from lockstep._fuzz.evaluation import Invalid, evaluated
from lockstep._fuzz.faults import Fault
from lockstep._fuzz.sample import Node, Sample
from lockstep._fuzz.schemas import schema_of
from lockstep._fuzz.traits import USUAL_OPSETS
from lockstep._fuzz.values import PLAIN, draw_values
from lockstep_proto._tensors import Array

# A step yields plainer forms of a graph. Their values may be stale, and they may be invalid.
Step = Callable[[Sample], Iterator[Sample]]
_MOST_RUNS = 80
_MOST_RUNS_OF_A_HANG = 12
_SMALL_SIZE = 2


def _fewer_nodes(sample: Sample) -> Iterator[Sample]:
    nodes = sample.nodes
    if len(nodes) > 2:
        yield from (sample.keeping([node]) for node in reversed(nodes))
    if len(nodes) > 1:
        yield from (sample.without([node]) for node in reversed(nodes))


def _fewer_outputs(sample: Sample) -> Iterator[Sample]:
    read = {name for node in sample.nodes for name in node.inputs}
    for name in (name for name in sample.outputs if name in read):
        yield replace(sample, outputs=tuple(one for one in sample.outputs if one != name))


def _with_node(sample: Sample, old: Node, new: Node) -> Sample:
    outputs = tuple(name for name in sample.outputs if name in new.outputs or name not in old.outputs)
    return replace(sample, nodes=tuple(new if node is old else node for node in sample.nodes), outputs=outputs)


def _with_values(sample: Sample, values: Mapping[str, Array]) -> Sample:
    return replace(sample, values={**sample.values, **values})


def _defaults(sample: Sample) -> Iterator[Sample]:
    for node in sample.nodes:
        schema = schema_of(node.op_type, sample.opset)
        optional = [name for name in node.attributes if not schema.attributes[name].is_required]
        for dropped in ([optional] if len(optional) > 2 else []) + [[name] for name in optional]:
            kept = {name: value for name, value in node.attributes.items() if name not in dropped}
            yield _with_node(sample, node, replace(node, attributes=kept))
        for index in (index for index, name in enumerate(node.inputs) if name and index):
            if (formal := schema.input(index)).is_optional or (formal.is_variadic and index > 1):
                inputs = [*node.inputs[:index], *[""] * formal.is_optional, *node.inputs[index + 1 :]]
                while not inputs[-1]:
                    inputs.pop()
                yield _with_node(sample, node, replace(node, inputs=tuple(inputs)))
        if schema.outputs[-1].is_optional and len(node.outputs) > 1:
            yield _with_node(sample, node, replace(node, outputs=node.outputs[:-1]))


def _positive_axes(sample: Sample) -> Iterator[Sample]:
    for node in (node for node in sample.nodes if node.inputs):
        # Some operators count the axes of their result.
        tensor = node.outputs[0] if node.op_type in ("OneHot", "Unsqueeze") else node.inputs[0]
        rank = max(sample.values[tensor].ndim, 1)
        for name in node.attributes.keys() & {"axis", "axes"}:
            if np.min(node.attributes[name], initial=0) < 0:
                positive = np.mod(node.attributes[name], rank).tolist()
                yield _with_node(sample, node, replace(node, attributes={**node.attributes, name: positive}))
        for formal, name in node.named_inputs(sample.opset):
            if (
                name in sample.leaves
                and formal in ("axis", "axes", "indices")
                and sample.values[name].min(initial=0) < 0
            ):
                array = sample.values[name]
                yield _with_values(sample, {name: np.asarray(array.clip(0) if formal == "indices" else array % rank)})


def _usual_operands(sample: Sample) -> Iterator[Sample]:
    """Usually the first operand of a node is an input or is computed, and the others are constant."""
    firsts, foldable = {node.inputs[0] for node in sample.nodes if node.inputs}, sample.foldable()
    for node in sample.nodes:
        if node.inputs and node.inputs[0] in sample.constants and foldable.issuperset(node.inputs):
            yield replace(sample, constants=sample.constants - {node.inputs[0]})
    yield from (replace(sample, constants=sample.constants | {name}) for name in sample.inputs if name not in firsts)


def _usual_opset(sample: Sample) -> Iterator[Sample]:
    opset = min(max(sample.opset, USUAL_OPSETS.start), USUAL_OPSETS[-1])
    if opset == sample.opset or not all(onnx.defs.has(name, opset) for name in sample.operators):
        return
    moved = replace(sample, opset=opset)
    for node in sample.nodes:
        schema, inputs, attributes = schema_of(node.op_type, opset), [*node.inputs], dict(node.attributes)
        # Later opsets have made inputs of many attributes.
        for formal in schema.inputs[len(inputs) :]:
            if formal.name.lower() in attributes.keys() - schema.attributes.keys() and "int64" in formal.dtypes:
                inputs.append(name := f"{node.outputs[0]}_{formal.name}")
                moved = _with_values(moved, {name: np.array(attributes.pop(formal.name.lower()), np.int64, ndmin=1)})
                moved = replace(moved, constants=moved.constants | {name})
        moved = _with_node(moved, node, replace(node, inputs=tuple(inputs), attributes=attributes))
    yield moved


def _data(sample: Sample) -> list[str]:
    """Names the inputs and constants that hold data, as opposed to shapes and indices."""
    names = []
    for node in sample.nodes:
        schema = schema_of(node.op_type, sample.opset)
        for index, name in enumerate(node.inputs):
            formal = schema.input(index)
            is_data = "float32" in formal.dtypes or not index or formal.type_name == schema.inputs[0].type_name
            names += [name] if is_data and formal.name not in ("scales", "roi", "depth") else []
    return [name for name in sample.leaves if name in names]


def _in_float32(sample: Sample) -> Iterator[Sample]:
    arrays = {name: sample.values[name] for name in _data(sample)}
    for dtype in sorted({array.dtype.name for array in arrays.values()} - {"float32"}):
        yield _with_values(sample, {name: x.astype(np.float32) for name, x in arrays.items() if x.dtype == dtype})


def _plain_values(sample: Sample) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for name in _data(sample):
        array = sample.values[name]
        if not np.isfinite(array).all() or np.abs(array.astype(np.float64)).max(initial=0) > 300:
            kinds = (PLAIN, "above one")
            yield from (
                _with_values(sample, {name: draw_values(random, array.shape, array.dtype.name, x)}) for x in kinds
            )
    if empty := {name: sample.values[name] for name in _data(sample) if not sample.values[name].size}:
        shapes = {name: [size or _SMALL_SIZE for size in array.shape] for name, array in empty.items()}
        yield _with_values(sample, {x: draw_values(random, shapes[x], empty[x].dtype.name, "above one") for x in empty})
    if scalars := [name for name in _data(sample)[:1] if not sample.values[name].ndim]:
        yield _with_values(sample, {name: sample.values[name].reshape(1) for name in scalars})


def _smaller(sample: Sample) -> Iterator[Sample]:
    """Cuts all axes of one size together, since they may have to match."""
    arrays = {name: sample.values[name] for name in _data(sample)}
    for size in sorted({size for array in arrays.values() for size in array.shape if size > _SMALL_SIZE}, reverse=True):
        for less in sorted({_SMALL_SIZE, (size + 1) // 2}):
            cuts = {name: tuple(slice(less if one == size else None) for one in x.shape) for name, x in arrays.items()}
            yield _with_values(sample, {name: np.array(array[cuts[name]]) for name, array in arrays.items()})


def _trivial(sample: Sample) -> Iterator[Sample]:
    """Yields graphs that only pass one of the tensors on. A fault that they show belongs to no operator."""
    for name in _data(sample)[:2]:
        array = sample.values[name]
        values = {name: array, "one": np.ones((), array.dtype)}
        for node in (Node("Identity", (name,), ("y",)), Node("Sub", (name, "one"), ("y",))):
            if [node.op_type] != sample.operators:
                yield Sample(
                    sample.opset,
                    (node,),
                    values,
                    frozenset(["one", *sample.constants] if not sample.inputs else ["one"]),
                    node.outputs,
                )


_PLAINER: tuple[Step, ...] = (
    _fewer_outputs,
    _usual_operands,
    _defaults,
    _positive_axes,
    _in_float32,
    _usual_opset,
    _plain_values,
)


class Reducer:
    """`test` runs a graph and returns the suspect backend's fault on it, if it has one."""

    def __init__(self, sample: Sample, fault: Fault, test: Callable[[Sample], Fault | None]) -> None:
        self.sample, self.fault, self._test = sample, fault, test
        self._runs_left = _MOST_RUNS_OF_A_HANG if fault.kind == "hang" else _MOST_RUNS
        self._tried: set[int] = set()
        # This says that the fault shows whatever the operator is.
        self.is_general = False

    def _accepts(self, candidate: Sample, *, is_any_symptom: bool) -> bool:
        with contextlib.suppress(Invalid, KeyError):  # An attribute may not exist in another opset.
            candidate = evaluated(candidate)
            key = hash((candidate.model().SerializeToString(), *(one.tobytes() for one in candidate.inputs.values())))
            if key in self._tried or not self._runs_left or not candidate.outputs:
                return False
            self._tried.add(key)
            self._runs_left -= 1
            fault = self._test(candidate)
            if fault and (self._may_be_the_root(fault) if is_any_symptom else self._is_alike(fault)):
                self.sample, self.fault = candidate, fault
                return True
        return False

    def _is_alike(self, fault: Fault) -> bool:
        is_same = (fault.kind, fault.symptom) == (self.fault.kind, self.fault.symptom)
        return is_same and fault.is_sided >= self.fault.is_sided

    def _may_be_the_root(self, fault: Fault) -> bool:
        """A wrong shape or type becomes any fault further on, and one message may name several operators."""
        return fault.kind == self.fault.kind or (fault.kind == "wrong" and fault.symptom != "values")

    def _repeat(self, step: Step, *, is_any_symptom: bool = False) -> None:
        while any(self._accepts(one, is_any_symptom=is_any_symptom) for one in step(self.sample)):
            pass

    def drop_nodes(self) -> None:
        self._repeat(_fewer_nodes, is_any_symptom=True)

    def simplify(self) -> None:
        for step in _PLAINER:
            self._repeat(step)
        self._repeat(_fewer_nodes)
        if len(self.sample.nodes) == 1 and self.fault.kind != "hang":
            self.is_general = any(self._accepts(one, is_any_symptom=False) for one in _trivial(self.sample))

    def shrink(self) -> None:
        if self.fault.kind != "refusal":
            self._repeat(_smaller)
