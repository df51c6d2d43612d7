"""Fixes a graph's input shapes, and folds all that follows from those and from its constants."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value
from lockstep._onnx.normalising.rewrites import fold_split

# Folding these would turn an int8 model into a float one, or a random value into a fixed one.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear", "Bernoulli", "Multinomial")
# ONNX's reference evaluator, which computes what is folded, is wrong on some forms of these.
MISEVALUATED = frozenset(
    [
        *("AveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool", "MaxPool", "ConvTranspose", "BatchNormalization"),
        *("LRN", "Hardmax", "LogSoftmax", "Softmax", "GRU", "LSTM", "RNN"),
    ]
)

# A constant that is computed from smaller ones may have this many elements.
_LARGEST_FOLDED = 1 << 24


_LARGEST_READ = 8192
_MOST_ROUNDS = 200


def count_operators(model: Any) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def _should_fold(node: Any) -> bool | None:
    if node.op_type in (*_NEVER_FOLDED, *MISEVALUATED, "Dropout") or node.op_type.startswith("Random"):
        return False
    # The optimizer leaves this one by default, to keep files small.
    return True if node.op_type == "ConstantOfShape" else None


def _is_small(node: Any) -> bool | None:
    """Leaves the choice to the optimizer's limits on size, except that it would transpose a weight of any size."""
    tensors = (value.const_value for value in node.inputs if value)
    reads_data = any(isinstance(tensor, ir.ExternalTensor) and tensor.size > _LARGEST_READ for tensor in tensors)
    return False if reads_data or _should_fold(node) is False else None


def rewrite_each(model: Any, op_type: str, rewrite: Callable[[Builder], list[Value]]) -> int:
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


def fold(model: Any, *, with_weights: bool = True) -> None:
    """Without `with_weights`, large constants are neither read nor made, and are left for the engines to fold."""
    common.InlinePass()(model)
    limits = {"input_size_limit": 1 << 62, "output_size_limit": _LARGEST_FOLDED} if with_weights else {}
    should_fold = _should_fold if with_weights else _is_small
    # Each round carries the sizes as far as the next shape that the graph computes.
    for _ in range(_MOST_ROUNDS):
        before = count_operators(model)
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold, **limits)
        rewrite_each(model, "Split", fold_split)
        common.RemoveUnusedNodesPass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.IdentityEliminationPass()(model)
        common.NameFixPass()(model)
        if count_operators(model) == before:
            break
    common.RemoveUnusedFunctionsPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def fix_inputs(graph: Any, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any]) -> None:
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


def fold_export(model: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """Makes an export what it would be if it had been exported for these shapes."""
    weights = {name: value.shape for name, value in model.graph.initializers.items()}
    declared = [value.shape for value in model.graph.outputs]
    fix_inputs(model.graph, {**weights, **shapes}, {})
    fold(model, with_weights=False)
    # PyTorch's exporter ends with these rules, some of which need known sizes.
    optimizer.optimize_ir(model, should_fold=_is_small)
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        if value.shape is None and shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
