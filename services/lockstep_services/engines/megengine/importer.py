"""Translates an ONNX model into a static MegEngine graph.

Every value that reaches an output is computed by MegEngine. Only what sets an operator up (a Reshape's shape,
a Slice's bounds) is worked out beforehand, since a static graph has to know it.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import megengine
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Unsupported, UnsupportedNode, last_line
from lockstep_services.engine_api.onnx_models import describe_node, opset_of
from lockstep_services.engines.megengine import operators  # noqa: F401  (This fills OPERATORS.)
from lockstep_services.engines.megengine.dtypes import narrow, native_dtype
from lockstep_services.engines.megengine.node import OPERATORS, Node, Tensor
from lockstep_services.engines.megengine.signature import GRAPH_FILE, Signature, narrow_input

_OPSETS = range(1, 30)
_READ_SHAPE_ONLY = ("Shape", "Size")


class _GraphTranslator:
    """Translates the nodes that the outputs need, in order, and evaluates static inputs on demand."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self.opset = opset_of(model)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._statics: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        self.guards: list[tuple[str, Tensor]] = []
        self._used = {value.name for value in model.graph.output}
        self._nodes = self._nodes_to_translate()

    def _nodes_to_translate(self) -> list[onnx.NodeProto]:
        nodes = []
        for node in reversed(self._graph.node):
            if node.op_type == "Constant" or not self._used.intersection(filter(None, node.output)):
                continue
            nodes.append(node)
            static = OPERATORS[node.op_type].static if node.op_type in OPERATORS else ()
            for index, name in enumerate(node.input):
                self._used.update(self._shape_sources(name) if index in static else [name])
        nodes.reverse()
        if lacking := [node for node in nodes if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx")]:
            others = sorted({node.op_type for node in lacking} - {lacking[0].op_type})
            also = f", and also {', '.join(others)}" if others else ""
            raise Unsupported(f"{describe_node(lacking[0])}: the MegEngine importer lacks this operator{also}")
        return nodes

    def _shape_sources(self, name: str) -> set[str]:
        """Returns the tensors whose shapes a static value is worked out from."""
        sources, pending, seen = set[str](), [name], {name}
        while pending:
            if node := self._producers.get(pending.pop()):
                if node.op_type in _READ_SHAPE_ONLY:
                    sources.add(node.input[0])
                else:
                    pending.extend(set(node.input) - seen - {""})
                    seen.update(node.input)
        return sources

    def is_used(self, name: str) -> bool:
        return bool(name) and name in self._used

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = megengine.Tensor(narrow(self.static(name)))
        return self.tensors[name]

    def static(self, name: str) -> Array:
        if name in self._initializers:
            return onnx.numpy_helper.to_array(self._initializers[name])
        if name not in self._statics:
            node = self._producers.get(name)
            if node is None:
                raise UnsupportedNode(f"it is set up from the values of input {name!r}, and the graph is static")
            if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
                raise UnsupportedNode(f"it is set up from the random numbers of {describe_node(node)}")
            if node.op_type in _READ_SHAPE_ONLY:
                feeds = {node.input[0]: np.broadcast_to(0, self.tensor(node.input[0]).shape)}
            else:
                feeds = {source: self.static(source) for source in node.input if source}
            sources, results = ([onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output))
            graph = onnx.helper.make_graph([node], "setting", sources, results)
            values: Any = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds)
            self._statics.update(zip(node.output, map(np.asarray, values), strict=False))
        return self._statics[name]

    def translate(self) -> None:
        for proto in self._nodes:
            try:
                self._translate(proto)
            except MemoryError:
                raise
            except Exception as error:
                raise Unsupported(f"{describe_node(proto)}: {last_line(error)}") from error

    def _translate(self, proto: onnx.NodeProto) -> None:
        node = Node(proto, self, self.guards)
        results = node.results(OPERATORS[proto.op_type].translate(node))
        if any(0 in result.shape for result in results.values()):
            raise UnsupportedNode("it makes an empty tensor")
        self.tensors.update(results)

    def output(self, value: onnx.ValueInfoProto) -> tuple[Tensor, str]:
        try:
            tensor = self.tensor(value.name)
            if not value.type.tensor_type.elem_type:
                raise UnsupportedNode("the model declares no tensor type for it")
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            if native_dtype(dtype) != np.dtype(tensor.dtype).name:
                raise UnsupportedNode(f"it is declared {dtype.name}, but comes out as {np.dtype(tensor.dtype).name}")
        except UnsupportedNode as error:
            raise Unsupported(f"output {value.name!r}: {error}") from None
        return tensor, dtype.name


def import_model(model: onnx.ModelProto, inputs: Mapping[str, Array], folder: Path) -> None:
    """Writes the plain graph and its signature into `folder`."""
    if opset_of(model) not in _OPSETS:
        raise Unsupported(f"the MegEngine importer reads opsets {_OPSETS[0]} to {_OPSETS[-1]}, not {opset_of(model)}")
    translator = _GraphTranslator(model)
    signature = Signature(list(inputs), [], [])

    def forward(*arguments: Tensor) -> list[Tensor]:
        for name, argument in zip(inputs, arguments, strict=True):
            translator.tensors[name] = argument if inputs[name].ndim else argument.reshape(())
        translator.translate()
        results = []
        for value in model.graph.output:
            tensor, dtype = translator.output(value)
            signature.outputs.append((value.name, dtype, [int(size) for size in tensor.shape]))
            results.append(tensor.reshape(tensor.shape or (1,)))
        signature.guards.extend(node for node, _ in translator.guards)
        return results + [magnitude for _, magnitude in translator.guards]

    traced = megengine.jit.trace(forward, symbolic=True, capture_as_const=True, symbolic_shape=False)
    traced(*(megengine.Tensor(narrow_input(name, array)) for name, array in inputs.items()))
    names = [f"input{index}" for index in range(len(inputs))]
    # The newer format is one FlatBuffer, which holds 2 GiB at most. The older keeps the weights beside it.
    is_large = sum(4 * math.prod(tensor.dims) for tensor in model.graph.initializer) > 1 << 30
    kind = "FBS" if is_large else None
    traced.dump(str(folder / GRAPH_FILE), arg_names=names, optimize_for_inference=False, dump_format=kind)
    signature.write(folder)
