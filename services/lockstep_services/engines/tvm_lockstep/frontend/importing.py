"""Extends TVM's importer with symbolic sizes, recurrent layers and narrow weights."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

from lockstep_services.engine_api.onnx_models import attributes_of, opset_of
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import MOST_ELEMENTS, dtype_of, known_shape, tensor_type
from lockstep_services.engines.tvm_lockstep.frontend import narrow, size_tensors
from lockstep_services.engines.tvm_lockstep.frontend.assumptions import CHECK, Undecided
from lockstep_services.engines.tvm_lockstep.frontend.deferred import Deferred
from lockstep_services.engines.tvm_lockstep.frontend.input_sizes import InputSizes
from lockstep_services.engines.tvm_lockstep.frontend.recurrent import RecurrentLayer
from lockstep_services.engines.tvm_lockstep.frontend.sized_operators import CONVERTERS, Operator
from lockstep_services.engines.tvm_lockstep.graph.sizes import is_fixed
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.kernels.recurrent import GATES
from lockstep_services.engines.tvm_lockstep.packed import sized_inputs

_OWN_OPERATORS = {*GATES, "MatMulNBits"}
_MOVES = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")
_WIDER: dict[int, type] = {onnx.TensorProto.INT4: np.int8, onnx.TensorProto.UINT4: np.uint8}


def _filter_axis(readers: Sequence[onnx.NodeProto], name: str, quantized: set[str]) -> int | None:
    """Returns the axis of a matrix's filters, if only products with float activations read it."""
    axes = {
        (1 - attributes_of(node).get("transB", 0))
        if node.op_type in ("MatMul", "Gemm") and node.input[1] == name and node.input[0] not in quantized
        else None
        for node in readers
    }
    return axes.pop() if len(axes) == 1 else None


class _Importer(ONNXGraphImporter):
    def __init__(self, graph: onnx.GraphProto, cpu: Cpu, sizes: InputSizes | None) -> None:
        super().__init__(None, "float32")
        self._cpu, self._sizes = cpu, sizes
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._quantized = set[str]()
        for node in graph.node:
            if node.op_type == "DequantizeLinear" or (node.op_type in _MOVES and node.input[0] in self._quantized):
                self._quantized.add(node.output[0])
        self._node = onnx.NodeProto()

    @property
    def _sized_inputs(self) -> list[Expr]:
        return sized_inputs([one for one in self._inputs.values() if isinstance(one, relax.Var)])

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        kinds = {node.op_type for node in graph.node} - _OWN_OPERATORS
        super()._check_for_unsupported_ops(onnx.GraphProto(node=[onnx.NodeProto(op_type=kind) for kind in kinds]))

    def _parse_array(self, tensor: onnx.TensorProto) -> Any:
        """NumPy's codes of 4 bits mean nothing to TVM. A wider zero point would change how another operator rounds."""
        if tensor.data_type in _WIDER and {node.op_type for node in self._readers[tensor.name]} == {"DequantizeLinear"}:
            tensor = numpy_helper.from_array(numpy_helper.to_array(tensor).astype(_WIDER[tensor.data_type]))
        return super()._parse_array(tensor)

    def _parse_graph_input(self, graph: onnx.GraphProto) -> None:
        super()._parse_graph_input(graph)
        for name, shape in self._sizes.shapes.items() if self._sizes else ():
            fixed = self._nodes[name]
            self._inputs[name] = self._nodes[name] = relax.Var(_name_of(fixed), tensor_type(shape, dtype_of(fixed)))

    def _parse_value_proto(self, value: Any) -> Any:
        """This is the one place where TVM's importer shows the node that it is about to convert."""
        self._node = value if isinstance(value, onnx.NodeProto) else self._node
        return super()._parse_value_proto(value)

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        super()._construct_nodes(graph)
        for output in graph.output:
            self._nodes[output.name] = self._tensor(self._nodes[output.name])

    def _tensor(self, value: Expr) -> Expr:
        return value.tensor(self.bb, self._sized_inputs) if isinstance(value, Deferred) else value

    def _convert_operator(self, op_name: str, inputs: Sequence[Expr], attrs: Mapping[str, Any], opset: int) -> Expr:
        if self._sizes and (sizes := size_tensors.evaluate(op_name, inputs, attrs, self._sizes.assumptions)):
            return self._tensor(sizes) if is_fixed(*sizes.values.flat) else sizes
        result = self._with_narrow_weights(op_name, inputs, attrs)
        if result is None and self._sizes and op_name in CONVERTERS:
            given = [self._tensor(one) if isinstance(one, narrow.Dequantized) else one for one in inputs]
            result = CONVERTERS[op_name](Operator(self.bb, self._sized_inputs, self._sizes.assumptions, given, attrs))
        if result is None:
            result = self._with_tensors(op_name, onnx_input(map(self._tensor, inputs)), attrs, opset)
        if isinstance(result, Deferred):
            return result
        result = self.bb.normalize(result)
        if self._sizes:
            self._require_sizes(self._sizes, result)
        return result

    def _with_tensors(self, name: str, inputs: Sequence[Expr], attributes: Mapping[str, Any], opset: int) -> Expr:
        if name in GATES:
            return RecurrentLayer(name, inputs, attributes, self._cpu).emit(self.bb, self._sized_inputs)
        if name == "MatMulNBits":
            return narrow.matmul_n_bits(self.bb, inputs, attributes)
        if name == "Einsum" and not all(is_fixed(*known_shape(one) or ()) for one in inputs):
            raise Undecided("TVM's Einsum takes any two symbolic sizes of a label to be equal")
        is_same = attributes.get("auto_pad", b"").startswith(b"SAME")
        if is_same and self._sizes and not is_fixed(*(known_shape(inputs[0]) or ())[2:]):
            raise Undecided("its padding depends on the size")
        return super()._convert_operator(name, inputs, attributes, opset)

    def _with_narrow_weights(self, name: str, inputs: Sequence[Expr], attributes: Mapping[str, Any]) -> Expr | None:
        # The nodes of a branch are not shown, and their constants would be out of scope elsewhere.
        if name == "DequantizeLinear" == self._node.op_type and not any(isinstance(x, Deferred) for x in inputs):
            output = self._node.output[0]
            return narrow.dequantized(inputs, attributes, _filter_axis(self._readers[output], output, self._quantized))
        if name not in ("MatMul", "Gemm") or not isinstance(weights := inputs[1], narrow.Dequantized):
            return None
        if attributes.get("transA") or (attributes.get("alpha", 1), attributes.get("beta", 1)) != (1, 1):
            return None
        result = (weights.transposed() if attributes.get("transB") else weights).product(
            self.bb, self._tensor(inputs[0])
        )
        return result if inputs[2] is None else relax.op.add(result, self._tensor(inputs[2]))

    def _require_sizes(self, sizes: InputSizes, result: Expr) -> None:
        """A kernel takes no empty tensor, and has indices of 32 bits."""
        for one in result.fields if isinstance(result, relax.Tuple) else [result]:
            if not is_fixed(*(shape := known_shape(one) or ())):
                for size in shape:
                    sizes.assumptions.require(1, size)
                sizes.assumptions.require(math.prod(shape), MOST_ELEMENTS)


def _name_of(variable: Expr) -> str:
    return str(getattr(variable, "name_hint", None) or variable.name)


def import_onnx(model: onnx.ModelProto, cpu: Cpu, sizes: InputSizes | None = None) -> Any:
    importer = _Importer(model.graph, cpu, sizes)
    module = importer.from_onnx(model.graph, opset_of(model))
    if sizes:
        module[CHECK] = sizes.assumptions.check(sized_inputs(module["main"].params), cpu)
    return module
