"""Counts the operations and the bytes of one run of a model.

- Products, convolutions, attention and recurrent layers take two operations for each multiply-add.
- Softmax, GELU and the norms take two to seven for each element. Other elementwise operators and reductions take one.
- Pooling and resizing take one for each tap of the window, or two if the taps have weights.
- Reshapes, transposes, lookups and all that follows from constants take none.

The bytes are those of the inputs, the weights and the outputs, packed if they have 2, 4 or 6 bits. Of a lookup table,
only the rows that are read count. Intermediate tensors do not count, since a perfect engine keeps them in its caches.
"""

import json
import math
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import onnx

from lockstep._base.cache import cached_file, fingerprint
from lockstep._onnx import inference
from lockstep._onnx.graph import Graph, attribute, subgraphs
from lockstep._onnx.inference import Inferred
from lockstep._onnx.model import Model
from lockstep._onnx.precision import computes_in_half, is_quantized
from lockstep_proto._blobs import file_sha256

VIEWS = frozenset(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"])
POINTWISE = VIEWS | {
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BatchNormalization", "BitShift",
    "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Cosh",
    "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish",
    "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg",
    "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh",
    "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tan", "Tanh", "ThresholdedRelu", "Where", "Xor",
}  # fmt: skip
_LOOKUPS = frozenset(["Gather", "GatherND", "GatherElements", "Slice"])
_MOVES = VIEWS | _LOOKUPS | {
    "Transpose", "Concat", "Split", "Pad", "Expand", "Tile", "Cast", "CastLike", "ScatterND", "ScatterElements",
    "DepthToSpace", "SpaceToDepth", "Trilu", "ConstantOfShape", "Scatter", "ReverseSequence", "CenterCropPad", "Shape",
    "Size",
}  # fmt: skip
# These take so many steps for each element of their input. A softmax has max, subtract, exp, sum and divide.
_STEPS = {
    "Softmax": 5, "LogSoftmax": 5, "LayerNormalization": 7, "InstanceNormalization": 7, "GroupNormalization": 7,
    "RMSNormalization": 4, "BatchNormalization": 2, "Gelu": 5,
}  # fmt: skip
# These take one step for each element of their input or output, whichever is larger.
_ONE_STEP = POINTWISE | {
    "ArgMax", "ArgMin", "CumSum", "DequantizeLinear", "DynamicQuantizeLinear", "GlobalAveragePool", "GlobalLpPool",
    "GlobalMaxPool", "Hardmax", "OneHot", "QuantizeLinear", "Range",
}  # fmt: skip
# This matches the names of the types that are packed, such as int4 and float4_e2m1fn.
_PACKED = re.compile(r"(?:u?int|float)([246])(?:_|$)")
# A smaller graph is counted faster than its entry in the cache is written.
_FEWEST_NODES_TO_CACHE = 50


@dataclass(frozen=True)
class Work:
    # A multiply-add is two, and any other operation one.
    flops: int
    # Each input, output and weight counts once, which is the least that any engine has to move.
    bytes: int
    # These kinds of node are left out, since their work depends on the data or is not known.
    uncounted: Sequence[str] = ()


def einsum_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the result, with no ellipsis."""
    equation = equation.replace(" ", "")
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    written = left.split(",")
    # Each operand's ellipsis stands for this many axes.
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(written, ranks, strict=True)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(written, hidden, strict=True)]
    result = result if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, result.replace("...", spare[: max(hidden)][::-1])


def _einsum(equation: str, shapes: Sequence[Sequence[int]]) -> int:
    """Counts the operands as multiplied two at a time, in a cheap order."""
    terms, result = einsum_terms(equation, [*map(len, shapes)])
    sizes: dict[str, int] = {}
    for letter, size in (
        pair for term, shape in zip(terms, shapes, strict=True) for pair in zip(term, shape, strict=True)
    ):
        sizes[letter] = max(size, sizes.get(letter, 0))
    if len(terms) == 1:
        return math.prod(sizes.values())
    operands = (np.broadcast_to(0, shape) for shape in shapes)
    path, _ = np.einsum_path(f"{','.join(terms)}->{result}", *operands, optimize=("greedy", 1 << 62))
    total = 0
    for positions in path[1:]:
        taken = [set(terms.pop(position)) for position in sorted(map(int, positions), reverse=True)]
        later = set(result).union(*terms)
        # An axis that only one operand has is summed before the product.
        letters = (set.union(*taken) & later) | set.intersection(*taken)
        total += 2 * (len(taken) - 1) * math.prod(sizes[letter] for letter in letters)
        total += sum(math.prod(sizes[letter] for letter in one) for one in taken if one - letters)
        terms.append("".join(letters & later))
    return total


def _operations(node: onnx.NodeProto, inputs: Sequence[Sequence[int]], output: Sequence[int]) -> int:
    kind, made, read = node.op_type, math.prod(output), math.prod(inputs[0] if inputs else ())
    if kind in ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose"):
        return 2 * (read if kind == "ConvTranspose" else made) * math.prod(inputs[3 if kind[0] == "Q" else 1][1:])
    if kind == "DeformConv":
        # Each input value of each window is blended from four.
        windows = made // output[1] * inputs[0][1] * math.prod(inputs[1][2:])
        return 2 * made * math.prod(inputs[1][1:]) + 8 * windows
    if kind in ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm"):
        return 2 * made * inputs[0][0 if attribute(node, "transA", 0) else -1]
    if kind in ("LSTM", "GRU", "RNN"):
        return 2 * math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    if kind == "Attention":
        keys = inputs[1][-2] + (inputs[4][-2] if node.input[4:] and node.input[4] else 0)
        return keys * (2 * (read + made) + 6 * int(attribute(node, "q_num_heads", 1)) * math.prod(inputs[0][:-1]))
    if kind == "Einsum":
        return _einsum(attribute(node, "equation", b"").decode(), inputs)
    if kind in ("Resize", "Upsample"):
        blended = sum(before != after for before, after in zip(inputs[0], output, strict=True))
        taps = {b"linear": 2, b"cubic": 4}.get(attribute(node, "mode", b"nearest"))
        return 2 * made * taps**blended if taps else 0
    if kind.endswith("Pool") and (window := attribute(node, "kernel_shape", None)):
        return made * math.prod(window)
    if kind not in _STEPS and kind not in _ONE_STEP and not kind.startswith("Reduce"):
        raise ValueError(f"there is no rule for {kind}")
    return _STEPS.get(kind, 1) * max(made, read)


def _bytes(found: Inferred, name: str) -> int:
    """Returns a tensor's bytes, or those that are picked from it if it is only a table to look things up in."""
    if found.element_type(name) not in onnx.helper.get_all_tensor_dtypes():
        return 0
    size, readers = found.size(name) or 0, [found.topology.nodes[index] for index in found.topology.readers[name]]
    if readers and all(node.op_type in _LOOKUPS and node.input[0] == name for node in readers):
        size = min(size, sum(found.size(node.output[0]) or size for node in readers))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(found.element_type(name))
    bits = int(packed[1]) if (packed := _PACKED.match(dtype.name)) else 8 * dtype.itemsize
    return -(-size * bits // 8)


def _count(model: Model, shapes: Mapping[str, Sequence[int]]) -> Work:
    found, flops, uncounted = Inferred(model.graph.inlined, shapes), 0, set[str]()
    topology = found.topology
    nodes = [topology.nodes[index] for index in topology.place]
    for node in (node for node in nodes if node.op_type not in _MOVES and topology.static.isdisjoint(node.output)):
        sizes = [found.shape(name) if name else () for name in (*node.input, next(filter(None, node.output)))]
        known = [one for one in sizes if one is not None]
        try:
            if known != sizes or node.domain not in ("", "ai.onnx") or any(subgraphs(node)):
                raise ValueError
            flops += _operations(node, known[:-1], known[-1])
        except (ValueError, IndexError, TypeError):
            uncounted.add(node.op_type)
    given = topology.readers.keys() - topology.maker.keys()
    constants = [node.output[0] for node in nodes if node.op_type == "Constant"]
    moved = sum(_bytes(found, name) for name in (*given, *constants, *topology.outputs))
    return Work(flops, moved, sorted(uncounted))


def count_work(model: Model, shapes: Mapping[str, Sequence[int]]) -> Work | None:
    """Returns None for a model that has no ONNX form."""
    if not model.files:
        return None
    if len(model.graph.proto.node) < _FEWEST_NODES_TO_CACHE:
        return _count(model, shapes)
    key = fingerprint(model.files[0].sha256, shapes, [file_sha256(Path(one)) for one in (__file__, inference.__file__)])
    path = cached_file(f"work-{key}", "work.json", lambda: json.dumps(astuple(_count(model, shapes))).encode())
    return Work(*json.loads(path.read_bytes()))


def may_save_work(graph: Graph) -> bool:
    """Says whether an engine can do less than is counted: by Winograd's method, or with narrower numbers."""
    kernels = (graph.dimensions(node.input[1])[2:] for node in graph.nodes_of("Conv"))
    return any(size != 1 for kernel in kernels for size in kernel) or is_quantized(graph) or computes_in_half(graph)
