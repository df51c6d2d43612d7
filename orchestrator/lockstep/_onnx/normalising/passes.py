"""Normalises a model in memory. The general passes are onnx-ir's and onnxscript's."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from lockstep._onnx.normalising.builder import OPSET, NotRewritable, array_of
from lockstep._onnx.normalising.folding import count_operators, fix_inputs, fold, rewrite_each
from lockstep._onnx.normalising.functions import body_opsets, call_body
from lockstep._onnx.normalising.rewrites import REWRITES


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
    has_own = op_type in REWRITES and model.opset_imports[""] >= OPSET
    if count := has_own and rewrite_each(model, op_type, REWRITES[op_type]):
        return count
    # ONNX's function serves for a form that Lockstep's rewrite does not cover.
    nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", op_type)]
    return sum(call_body(model, node) for node in nodes)


def normalise(
    model: Any, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any], op_types: Collection[str]
) -> list[str]:
    """Changes the model in place, for these input shapes and values, and returns what was done as phrases."""
    before, opset, functions = count_operators(model), model.opset_imports.get("", 0), len(model.functions)
    declared = {value.name: value.shape for value in model.graph.outputs}
    model.ir_version = max(model.ir_version, 7)
    fix_inputs(model.graph, shapes, values)
    fold(model)
    done = [f"took {name!r} as {np.ravel(value)[0]}" for name, value in values.items()]
    done += ["inlined its functions"] if functions else []
    after = count_operators(model)
    if after["If"] < before["If"]:
        done.append("inlined the branches that are taken")
    if after != before and not functions:
        done.append(f"folded its constants and shapes, from {before.total()} nodes to {after.total()}")
    wanted = max([OPSET, *(min(body_opsets(name, opset), default=0) for name in op_types if name not in REWRITES)])
    if 0 < opset < wanted:
        _lift(model, wanted)
        done += [f"lifted opset {opset} to {wanted}"] if model.opset_imports[""] != opset else []
        fold(model)
    for op_type in sorted(op_types) if opset else ():
        count = 0
        # The sizes behind one node may be known only once it has been rewritten.
        while more := _rewrite(model, op_type):
            count += more
            fold(model)
        done += [f"wrote {count} {op_type} with simpler operators"] if count else []
    if [value.name for value in model.graph.outputs] != [*declared]:
        raise ValueError("the outputs lost their names")
    for value in model.graph.outputs:
        value.shape = declared[value.name] if value.shape is None else value.shape
    return done
