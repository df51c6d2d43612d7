"""Makes a copy of a model in which each result that engines may round differently is moved at random.

The constants below say which results those are, and by how much they move. Unlike noise on the inputs and the weights,
this works for inputs that are tokens, reads no weights, and gives any number of runs from one prepared model.
"""

import itertools
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._onnx.graph import Graph, attribute, names_read, subgraphs, without_functions
from lockstep._onnx.model import Model
from lockstep._onnx.precision import FLOAT_TYPES, HALF_TYPES, quantizes

_ULP = 2.0**-23
# A result moves by up to this share of itself. A sum of n terms moves by √n / 4 ulps where that is more.
_SIZE = 2 * _ULP
# Winograd's method with tiles of six rounds about five times as coarsely as the noise of a plain sum.
# MegEngine's fast-run picks it, and a U-Net is then off by 1.4e-5, where direct convolutions are off by 1.2e-6.
_WINOGRAD_FACTOR = 8
# A softmax that adds its terms one by one loses the small ones beside a large one, and all in the same direction. Over
# more terms than this, that outweighs its other rounding, with this share of an ulp for each term.
# TVM adds them so, and is off by 4e-5 over 6,625 classes.
_SHORT_SOFTMAX = 512
_LOST_SHARE = 1 / 16
_HALF_SIZES: dict[int, float] = {TensorProto.FLOAT16: 2.0**-10, TensorProto.BFLOAT16: 2.0**-7}
# A backend may compute a float32 model in one of these. Tensor cores cut TF32's last bits off, and do not round them.
_OWN_SIZES = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "TF32": 2.0**-9}
# A running sum in float16 loses whole terms once it has more than this many, which is no longer rounding.
_MOST_HALF_TERMS = 1024
# Near zero, float16 has steps of this size.
_HALF_STEP = 2.0**-24
# An ulp of float64 is this share of one of float32.
_DOUBLE_SHARE = 2.0**-29
# Integer kernels round the bias and the ratio of the scales, which a float simulation does not.
_SIZE_BEFORE_QUANTIZING = 2.0**-15
# Engines compute these as a difference from one, so their error does not shrink with their value.
_SHIFT = 2 * _ULP
_SHIFTED = ("Celu", "Elu", "GRU", "Gelu", "LSTM", "LogSoftmax", "Mish", "Selu", "Sigmoid", "Softplus")
# Along a whole model, most steps round far less than they may. A single layer has no such slack, so there the operators
# that engines approximate, and those with many steps inside, move this many times as far.
_LAYER_FACTOR = 8
_SHIFTED_IN_LAYERS = (*_SHIFTED, "Cos", "Erf", "HardSigmoid", "HardSwish", "Log", "RNN", "Sin", "Tanh")
_PLAIN_SUMS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
# A dynamic quantizer that starts a layer gets the engine's very input, so only its own division can move a code.
_SIZE_BEFORE_DYNAMIC = 16 * _ULP
# From this opset on, ONNX Runtime has no kernel for RandomUniformLike.
_OPSET_WITHOUT_RANDOM = 22

# The order of a sum is the engine's to choose. An operator is of this kind if its name holds one of these.
_SUMS = (
    "Attention", "AveragePool", "Conv", "CumSum", "DFT", "Det", "Einsum", "GRU", "Gemm", "GridSample", "LRN", "LSTM",
    "LpPool", "MatMul", "Mean", "Normalization", "RNN", "ReduceL", "ReduceProd", "Resize", "RoiAlign", "STFT", "Sum",
)  # fmt: skip
# Each engine approximates these in its own way.
_FUNCTIONS = frozenset([
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Gelu",
    "HardSigmoid", "HardSwish", "Log", "LogSoftmax", "Mish", "Pow", "Reciprocal", "Selu", "Sigmoid", "Sin", "Sinh",
    "Softmax", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh",
])  # fmt: skip
# Each of these has one right answer alone, but two in a row may be fused or reordered.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# Sums of whole numbers are exact in any order, and often become sizes.
_COUNTING = ("ReduceSum", "CumSum", "Sum")
# These keep the random factor that their input has.
_KEEPING = ("Flatten", "Identity", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Rounding:
    """Says how a backend computes, where that is coarser than its model says."""

    # It computes float32 in this precision.
    precision: str = ""
    # It keeps a running sum of float16 values in float16.
    sums_in_half: bool = False


AS_WRITTEN = Rounding()


class _Rewriter:
    def __init__(self, graph: Graph, rounding: Rounding, given: Collection[str] | None) -> None:
        self._graph, self._numbers = graph, itertools.count()
        self._rounding = rounding
        self._own_size = _OWN_SIZES.get(rounding.precision, 0)
        self._is_of_layers = given is not None
        self._given = {*(given or ())}
        self._guessed_types: dict[str, int] = {}
        floats = (one.name for one in graph.proto.input if graph.element_type(one.name) in FLOAT_TYPES)
        weights = {tensor.name for tensor in graph.proto.initializer}
        # These depend on the inputs' values.
        self._varying = {one.name for one in graph.proto.input} - weights
        # These are measurements, as opposed to constants, masks and counts.
        self._data = {name for name in floats if "mask" not in name.lower() or name in self._given} - weights
        self._moved: set[str] = set()

    def _type(self, name: str) -> int:
        return self._graph.element_type(name) or self._guessed_types.get(name, TensorProto.UNDEFINED)

    def _narrow_size(self, kind: int) -> float:
        """Returns an ulp of the type in which such values are computed, or 0 for float32 and wider."""
        return max(_HALF_SIZES.get(kind, 0), self._own_size if kind in (TensorProto.FLOAT, *HALF_TYPES) else 0)

    def _fresh_name(self) -> str:
        return f"lockstep_noise_{next(self._numbers)}"

    def _drawing(self, like: str, name: str, centre: float, reach: float, *, is_double: bool) -> list[onnx.NodeProto]:
        """Returns the nodes that draw a number within `reach` of `centre` for each element of `like`."""
        seed, nodes = zlib.crc32(name.encode()) >> 8, list[onnx.NodeProto]()
        if self._graph.opset < _OPSET_WITHOUT_RANDOM:
            low, high = centre - reach, centre + reach
            return [make_node("RandomUniformLike", [like], [name], seed=float(seed), low=low, high=high)]

        def add(op_type: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
            nodes.append(make_node(op_type, inputs, [self._fresh_name() for _ in range(outputs)], **attributes))
            return nodes[-1].output[-1]

        def constant(value: object, dtype: type) -> str:
            return add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

        # The masks of two dropouts pick one of four evenly spread values.
        settings = constant(0.5, np.float32), constant(True, np.bool_)
        first, second = (add("Dropout", like, *settings, outputs=2, seed=seed + one) for one in range(2))
        levels = [constant(centre + reach * x / 4, np.float64 if is_double else np.float32) for x in (-3, -1, 1, 3)]
        halves = add("Where", first, *levels[:2]), add("Where", first, *levels[2:])
        return [*nodes, make_node("Where", [second, *halves], [name])]

    def _moving(self, source: str, target: str, kind: int, size: float, shift: float = 0) -> Iterator[onnx.NodeProto]:
        """Yields the nodes that make `target` from `source`."""
        steps: list[tuple[str, float, float]] = [("Mul", 1, max(self._narrow_size(kind), size))]
        is_half = kind == TensorProto.FLOAT16 or self._rounding.precision == "float16"
        shift = max(shift, _HALF_STEP) if is_half and self._is_of_layers else shift
        steps += [("Add", 0, shift)] if shift else []
        if kind in HALF_TYPES:
            yield make_node("Cast", [source], [source := self._fresh_name()], to=TensorProto.FLOAT)
        for operator, middle, reach in steps:
            drawn = self._fresh_name()
            is_double = kind == TensorProto.DOUBLE
            centre, reach = (0.0, reach * _DOUBLE_SHARE) if is_double else (float(middle), reach)
            yield from self._drawing(source, drawn, centre, reach, is_double=is_double)
            if is_double and middle:  # An attribute is a float32, which cannot hold a bound so near to 1.
                yield make_node("Exp", [drawn], [drawn := self._fresh_name()])
            yield make_node(operator, [source, drawn], [source := self._fresh_name()])
        if kind in HALF_TYPES:
            yield make_node("Cast", [source], [target], to=kind)
        else:
            yield make_node("Identity", [source], [target])

    def _cancelling(self, operand: str, source: str, target: str) -> Iterator[onnx.NodeProto]:
        """Moves a result by the rounding of its operand, as in OpenVINO's Softplus, x + log(1 + exp(-x))."""
        drawn, error = self._fresh_name(), self._fresh_name()
        yield from self._drawing(operand, drawn, 0, _SIZE, is_double=False)
        yield make_node("Mul", [operand, drawn], [error])
        yield make_node("Add", [source, error], [target])

    def _terms(self, node: onnx.NodeProto) -> float:
        """Returns how many terms each of a node's sums has, or 1 where that is unknown."""

        def sizes(name: str) -> list[int]:
            return [size if isinstance(size, int) else 1 for size in self._graph.dimensions(name)]

        first = sizes(node.input[0])
        if node.op_type == "Conv":
            return math.prod(sizes(node.input[1])[1:])
        if node.op_type in ("MatMul", "Gemm", "LayerNormalization"):
            return first[-1] if first else 1
        if node.op_type in ("InstanceNormalization", "GroupNormalization"):
            return math.prod(first[2:])
        return math.prod(first) / math.prod(made) if (made := sizes(node.output[0])) else 1

    def _softmax_terms(self, node: onnx.NodeProto) -> int:
        # Behind a shape that the graph computes, only the declared output may still have known sizes.
        dims = self._graph.dimensions(node.output[0]) or self._graph.dimensions(node.input[0])
        sizes = [size if isinstance(size, int) else 1 for size in dims]
        if self._graph.opset < 13:  # It then spans all the axes from its own on.
            return math.prod(sizes[attribute(node, "axis", 1) :])
        return math.prod(sizes[attribute(node, "axis", -1) :][:1])

    def _suits_winograd(self, node: onnx.NodeProto) -> bool:
        """Says whether the node is a dense convolution over a plane, with a window that slides one step at a time."""
        weights = self._graph.dimensions(node.input[1]) if node.op_type == "Conv" else []
        steps = {*attribute(node, "strides", []), *attribute(node, "dilations", [])}
        return len(weights) == 4 and 1 not in weights[1:] and steps <= {1}

    def _size(self, node: onnx.NodeProto) -> float:
        """Returns the share of themselves by which the node's results may move."""
        terms = self._softmax_terms(node) if node.op_type == "Softmax" else self._terms(node) if _is_sum(node) else 1
        if self._rounding.sums_in_half and self._type(node.output[0]) == TensorProto.FLOAT16:
            return math.sqrt(min(terms, _MOST_HALF_TERMS)) / 2 * _HALF_SIZES[TensorProto.FLOAT16]
        size = max(_SIZE, math.sqrt(terms) / 4 * _ULP) if _is_sum(node) else _SIZE
        if node.op_type == "Softmax" and terms > _SHORT_SOFTMAX:
            size = terms * _LOST_SHARE * _ULP
        if self._is_of_layers and (node.op_type in _FUNCTIONS or (_is_sum(node) and node.op_type not in _PLAIN_SUMS)):
            return _LAYER_FACTOR * size
        return _WINOGRAD_FACTOR * size if self._suits_winograd(node) else size

    def _shift(self, node: onnx.NodeProto) -> float:
        """Returns how far the node's results may move besides, however small they are."""
        if not self._is_of_layers:
            return _SHIFT if node.op_type in _SHIFTED else 0
        return 2 * _SHIFT if node.op_type in _SHIFTED_IN_LAYERS else 0

    def _follow(self, node: onnx.NodeProto) -> None:
        """Notes what the node's outputs depend on."""
        read = [] if node.op_type in ("Shape", "Size") else names_read(node)
        if not self._varying.isdisjoint(read):
            self._varying.update(node.output)
            reads_table = node.op_type == "Gather" and read[0] not in self._varying
            if reads_table or node.op_type == "DequantizeLinear" or not self._data.isdisjoint(read):
                float_or_unknown = (*FLOAT_TYPES, TensorProto.UNDEFINED)
                self._data.update(name for name in node.output if self._type(name) in float_or_unknown)
        if node.op_type in _KEEPING and node.input[0] in self._moved:
            self._moved.update(node.output)
        # Shape inference stops at an operator that it does not know.
        kinds = [kind for name in read if (kind := self._type(name)) in FLOAT_TYPES]
        gives_floats = _is_sum(node) or node.op_type in (*_FUNCTIONS, *_ARITHMETIC, *_KEEPING, "DequantizeLinear")
        if kinds and gives_floats and not node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear")):
            self._guessed_types[node.output[0]] = kinds[0]

    def _is_inexact(self, node: onnx.NodeProto) -> bool:
        """Says whether right engines may give different results for this node."""
        made = node.output[0]
        # An engine may go on with a wider value than the one that it shows.
        if not self._given.isdisjoint(node.input):
            return True
        if node.op_type in _FUNCTIONS:  # Tables of positions are made from constants, but single numbers are sizes.
            return made in self._varying or bool(self._graph.dimensions(made))
        if _is_sum(node):
            return made in (self._data if node.op_type in _COUNTING else self._varying)
        if made in self._data and node.op_type in (*_ARITHMETIC, "Cast") and self._narrow_size(self._type(made)):
            return True
        is_chained = node.op_type == "Div" or any(one.op_type in _ARITHMETIC for one in self._graph.readers[made])
        return made in self._data and node.op_type in _ARITHMETIC and is_chained

    def _moved_operands(self, node: onnx.NodeProto, size: float) -> Mapping[int, float]:
        """Returns how far each of a node's inputs moves, by position. That shows terms which cancel."""
        if node.op_type in ("QLinearConv", "QLinearMatMul"):
            return {6: _SIZE_BEFORE_QUANTIZING}
        if self._is_of_layers and node.op_type.startswith("DynamicQuantize"):
            return {0: _SIZE_BEFORE_DYNAMIC}
        if quantizes(node):
            return {0: _SIZE_BEFORE_QUANTIZING}
        # Such a backend rounds the weights too, and their errors do not average out over positions.
        if self._own_size and node.output[0] in self._data and node.op_type in (*_ARITHMETIC, *_PLAIN_SUMS):
            return {i: size for i, name in enumerate(node.input) if name not in self._moved and name}
        if self._own_size and node.input and node.input[0] in self._data and self._is_inexact(node):
            return {} if node.input[0] in self._moved else {0: size}
        is_rounded_already = node.input and self._type(node.input[0]) in HALF_TYPES and not self._rounding.sums_in_half
        if not _is_sum(node) or is_rounded_already:
            return {}
        moved = () if self._is_of_layers else self._moved
        return {i: size for i, name in enumerate(node.input[:2]) if name in self._data and name not in moved}

    def _rewritten(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        for inner in subgraphs(node):
            self._varying.update(one.name for one in inner.input)
            self._data.update(one.name for one in inner.input if self._type(one.name) in FLOAT_TYPES)
            self.rewrite(inner)
        if not node.output:
            yield node
            return
        self._follow(node)
        size = self._size(node)
        is_inexact, after = self._is_inexact(node), list[onnx.NodeProto]()
        for position, reach in self._moved_operands(node, size).items():
            if (kind := self._type(name := node.input[position])) in FLOAT_TYPES:
                node.input[position] = self._fresh_name()
                yield from self._moving(name, node.input[position], kind, reach)
        for position, name in enumerate(node.output if is_inexact else ()):
            if name and (kind := self._type(name)) in FLOAT_TYPES:
                node.output[position] = self._fresh_name()
                source = node.output[position]
                if node.op_type == "Softplus" and kind == TensorProto.FLOAT:
                    after += self._cancelling(node.input[0], source, source := self._fresh_name())
                after += self._moving(source, name, kind, size, self._shift(node))
                self._data.add(name)
                self._moved.add(name)
        yield node
        yield from after

    def rewrite(self, graph: onnx.GraphProto) -> None:
        nodes = [new for node in graph.node for new in self._rewritten(node)]
        del graph.node[:]
        graph.node.extend(nodes)


def _is_sum(node: onnx.NodeProto) -> bool:
    default_mode = b"nearest" if node.op_type == "Resize" else b""
    if node.op_type in ("Resize", "GridSample") and attribute(node, "mode", default_mode) == b"nearest":
        return False
    is_unknown = node.domain not in ("", "ai.onnx")
    return bool(node.input) and (is_unknown or any(part in node.op_type for part in _SUMS))


def add_noise(target: onnx.GraphProto, graph: Graph, rounding: Rounding, given: Collection[str] | None = None) -> None:
    """Rewrites `target`, which `graph` describes. For a cut into layers, `given` names the inputs from an engine."""
    _Rewriter(graph, rounding, given).rewrite(target)


def noisy_model(
    model: Model,
    shapes: Mapping[str, Sequence[int]],
    inner: Sequence[str],
    folder: Path,
    rounding: Rounding = AS_WRITTEN,
) -> Artifact:
    """Saves the copy, with the `inner` tensors as further outputs. External weights are neither read nor copied."""
    main, graph = model.files[0], model.graph.inlined.fixed(shapes)
    whole = without_functions(onnx.load_model_from_string(main.path.read_bytes()))
    add_noise(whole.graph, graph, rounding)
    outputs = {value.name for value in whole.graph.output}
    whole.graph.output.extend(graph.declaration(name) for name in dict.fromkeys(inner) if name not in outputs)
    (folder / "noisy.onnx").write_bytes(whole.SerializeToString())
    return replace(model.onnx, files=[ArtifactFile.of(folder / "noisy.onnx", main.name), *model.files[1:]])
