"""Normalises a model in memory. The general passes are onnx-ir's and onnxscript's."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from lockstep._onnx.normalising.builder import OPSET, Builder, NotRewritable, Value, array_of
from lockstep._onnx.normalising.functions import body_opsets, call_body
from lockstep._onnx.normalising.rewrites import REWRITES, fold_split

# Folding these would turn an int8 model into a float one, or a random value into a fixed one.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear", "Bernoulli", "Multinomial")
# A constant that is computed from smaller ones may have this many elements.
_LARGEST_FOLDED = 1 << 24
_MOST_ROUNDS = 200


def _operators(model: Any) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def _should_fold(node: Any) -> bool | None:
    if node.op_type in _NEVER_FOLDED or node.op_type.startswith("Random") or node.op_type == "Dropout":
        return False
    # The optimizer leaves this one by default, to keep files small.
    return True if node.op_type == "ConstantOfShape" else None


def _apply(model: Any, op_type: str, rewrite: Callable[[Builder], list[Value]]) -> int:
    """Rewrites each node of that type that it can, and counts them."""
    count = 0
    for node in [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", op_type)]:
        add = Builder(node)
        try:
            add.replace_with(rewrite(add))
            count += 1
        except NotRewritable:
            for unused in add.nodes:
                unused.resize_inputs(0)
    return count


def _simplify(model: Any) -> None:
    common.InlinePass()(model)
    limits = {"input_size_limit": 1 << 62, "output_size_limit": _LARGEST_FOLDED}
    # Each round carries the sizes as far as the next shape that the graph computes.
    for _ in range(_MOST_ROUNDS):
        before = _operators(model)
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold, **limits)
        _apply(model, "Split", fold_split)
        common.RemoveUnusedNodesPass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.IdentityEliminationPass()(model)
        common.NameFixPass()(model)
        if _operators(model) == before:
            break
    common.RemoveUnusedFunctionsPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def _fix_inputs(graph: Any, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any]) -> None:
    for value in [value for value in graph.inputs if value.name not in shapes]:
        graph.inputs.remove(value)
    # Declared shapes are often stale, and would stand in the way of those that follow from the inputs.
    for value in (output for node in graph.all_nodes() if not node.domain for output in node.outputs):
        value.shape = None
    for value in graph.inputs:
        value.shape = ir.Shape(shapes[value.name])
        if value.name in values:
            array = np.array(values[value.name], value.dtype.numpy())
            fixed = ir.node("Constant", [], {"value": ir.tensor(array)})
            fixed.outputs[0].name = f"{value.name}/fixed"
            graph.insert_before(graph.node(0), fixed)
            for reader, index in list(value.uses()):
                reader.replace_input_with(index, fixed.outputs[0])


def _old_rounding(resize: Any) -> str:
    """Returns how ONNX Runtime rounds positions before opset 11, when ONNX left that open."""
    with contextlib.suppress(NotRewritable):
        if resize.op_type == "Resize" and array_of(resize.inputs[1]).min() < 1:
            return "ceil"
    return "floor"


def _lift(model: Any, opset: int) -> None:
    """Converts the model to a later opset, or leaves it as it is if ONNX's converter cannot."""
    resizes = [node for node in model.graph.all_nodes() if node.op_type in ("Resize", "Upsample")]
    old = {node.outputs[0].name: _old_rounding(node) for node in resizes if model.opset_imports[""] < 11}
    version_converter.convert_version(model, opset, fallback=True)
    # The converter leaves these to the defaults of later opsets, which read other elements.
    for node in model.graph.all_nodes() if model.opset_imports[""] >= 11 else ():
        if node.op_type == "Resize" and node.outputs[0].name in old:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", old[node.outputs[0].name]))


def _rewrite(model: Any, op_type: str) -> int:
    if op_type in REWRITES:
        return _apply(model, op_type, REWRITES[op_type]) if model.opset_imports[""] >= OPSET else 0
    nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", op_type)]
    return sum(call_body(model, node) for node in nodes)


def normalise(
    model: Any, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any], op_types: Collection[str]
) -> list[str]:
    """Changes the model in place, for these input shapes and values, and returns what was done as phrases."""
    before, opset, functions = _operators(model), model.opset_imports.get("", 0), len(model.functions)
    declared = {value.name: value.shape for value in model.graph.outputs}
    model.ir_version = max(model.ir_version, 7)
    _fix_inputs(model.graph, shapes, values)
    _simplify(model)
    done = [f"took {name!r} as {np.ravel(value)[0]}" for name, value in values.items()]
    done += ["inlined its functions"] if functions else []
    after = _operators(model)
    if after["If"] < before["If"]:
        done.append("inlined the branches that are taken")
    if after != before and not functions:
        done.append(f"folded its constants and shapes, from {before.total()} nodes to {after.total()}")
    wanted = max([OPSET, *(min(body_opsets(name, opset), default=0) for name in op_types if name not in REWRITES)])
    if 0 < opset < wanted:
        _lift(model, wanted)
        done += [f"lifted opset {opset} to {wanted}"] if model.opset_imports[""] != opset else []
        _simplify(model)
    for op_type in sorted(op_types) if opset else ():
        count = 0
        # The sizes behind one node may be known only once it has been rewritten.
        while more := _rewrite(model, op_type):
            count += more
            _simplify(model)
        done += [f"wrote {count} {op_type} with simpler operators"] if count else []
    if [value.name for value in model.graph.outputs] != [*declared]:
        raise ValueError("the outputs lost their names")
    for value in model.graph.outputs:
        value.shape = declared[value.name] if value.shape is None else value.shape
    return done
