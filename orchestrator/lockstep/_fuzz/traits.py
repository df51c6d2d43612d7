"""Says what is special about a node. What is left of that in a reduced graph is what its fault depends on."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from lockstep._fuzz.defined import MOVES
from lockstep._fuzz.draft import RULES
from lockstep._fuzz.sample import Node, Sample
from lockstep._fuzz.schemas import schema_of
from lockstep._schema.fuzzing import Cause, FaultKind
from lockstep_proto._tensors import DTYPES, Array

USUAL_OPSETS = range(13, 22)
_INTEGER_TYPES = {name for name in DTYPES if "int" in name}
_EXACT_IN_FLOAT32 = 1 << 24


def _of_values(array: Array) -> Iterator[str]:
    if not array.size:
        yield "an empty tensor"
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        yield "NaN or infinity"
    elif array.dtype.kind in "iu" and np.abs(array.astype(np.float64)).max() > _EXACT_IN_FLOAT32:
        yield "large integers"


def _of_attributes(node: Node, opset: int) -> Iterator[str]:
    schema = schema_of(node.op_type, opset)
    for name, value in node.attributes.items():
        if name in ("axis", "axes") and np.min(value, initial=0) < 0:
            yield "a negative axis"
        is_needed = schema.attributes[name].is_required or name == "hidden_size"
        if not is_needed and not np.array_equal(value, schema.attributes[name].default):
            yield f"{name}={value}" if isinstance(value, str) else name


def _of_inputs(sample: Sample, node: Node) -> Iterator[str]:
    schema, foldable = schema_of(node.op_type, sample.opset), sample.foldable()
    is_folded = foldable.issuperset(node.inputs)
    for index, name in ((index, name) for index, name in enumerate(node.inputs) if name):
        formal, array = schema.input(index), sample.values[name]
        if formal.name in ("axis", "axes", "indices", "pads", "steps") and array.min(initial=0) < 0:
            yield "a negative axis" if formal.name.startswith("ax") else f"negative {formal.name}"
        if formal.is_optional:
            yield formal.name
        if index and name not in foldable:
            yield f"{formal.name} at run time"
        if formal.name not in ("roi", "scales", "starts", "ends"):
            yield from _of_values(array)
        if (
            array.dtype != np.float32
            and "float32" in formal.dtypes
            and not (index and array.dtype.kind != "f" and formal.type_name != "T")
        ):
            yield array.dtype.name
            yield from ["integers"] * (array.dtype.kind in "iu")
    if node.inputs and is_folded:
        yield "constant operands"
    if node.inputs and not sample.values[node.inputs[0]].ndim:
        yield "a scalar"
    if len(node.outputs) > max(schema.least_outputs, 1) and not schema.outputs[-1].is_variadic:
        yield "more outputs"


def traits(sample: Sample, nodes: Sequence[Node]) -> set[str]:
    found = {trait for node in nodes for trait in (*_of_attributes(node, sample.opset), *_of_inputs(sample, node))}
    found |= {"an empty tensor" for node in nodes for name in node.outputs if not sample.values[name].size}
    if sample.opset not in USUAL_OPSETS:
        found.add("an old opset" if sample.opset < USUAL_OPSETS.start else "a new opset")
    return found


def conditions_of(sample: Sample, kind: FaultKind) -> list[str]:
    """Engines lack kernels type by type, but mostly have one piece of code for all integers."""
    found = traits(sample, sample.nodes)
    if kind == "refusal" or "large integers" in found:
        found -= {"integers"}
    return sorted(found if kind == "refusal" else found - _INTEGER_TYPES)


def suspects(sample: Sample, cause: Cause) -> list[Node]:
    """Returns the nodes at which the graph may have a fault of that cause."""
    nodes = [node for node in sample.nodes if not cause.operators or node.op_type in cause.operators]
    if len(cause.operators) <= 1:
        return [node for node in nodes if traits(sample, [node]).issuperset(cause.conditions)]
    has_all = Counter(cause.operators) <= Counter(node.op_type for node in nodes)
    return nodes if has_all and traits(sample, nodes).issuperset(cause.conditions) else []


def _family(op_type: str) -> object:
    """Operators that share a rule, such as the reductions, mostly share their code in an engine too."""
    return RULES[op_type].fill if op_type in RULES else op_type in MOVES or "pointwise"


def are_akin(first: Cause, second: Cause) -> bool:
    """Says whether two causes are most likely one fault, though neither covers the other."""
    if (first.backends, first.kind, first.is_regression) != (second.backends, second.kind, second.is_regression):
        return False
    if first.kind == "refusal":
        words = [[word for word in one.symptom.split() if word not in one.operators] for one in (first, second)]
        return words[0] == words[1] and (len(words[0]) > 3 or first.operators == second.operators)
    families = [Counter(map(_family, one.operators)) for one in (first, second)]
    # A type alone is no trigger, since each operator rounds and overflows in its own way.
    has_same_trigger = bool({*first.conditions} - {*DTYPES, "integers"}) and first.conditions == second.conditions
    return first.symptom == second.symptom and families[0] == families[1] and has_same_trigger
