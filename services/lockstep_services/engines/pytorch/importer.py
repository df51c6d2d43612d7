"""Runs an ONNX graph as PyTorch calls. Every value that reaches an output is computed by PyTorch."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import UnsupportedNode, last_line
from lockstep_services.engine_api.nodes import Translation
from lockstep_services.engine_api.onnx_models import describe_node, names_read, opset_of
from lockstep_services.engines.pytorch import operators  # noqa: F401  (This fills OPERATORS.)
from lockstep_services.engines.pytorch.converter import converted, may_convert
from lockstep_services.engines.pytorch.dtypes import from_array, has_dtype
from lockstep_services.engines.pytorch.fusions import fuse
from lockstep_services.engines.pytorch.node import OPERATORS, Node, Subgraph, Tensor

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# These mean the same in ONNX Runtime's own domain.
_ALSO_MICROSOFTS = ("Gelu", "QuantizeLinear", "DequantizeLinear", "Trilu")


class NodeError(Exception):
    """Names the node or constant that failed, and the cause."""


@contextlib.contextmanager
def _naming(what: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (NodeError, MemoryError):
        raise
    except Exception as error:
        raise NodeError(f"{what()}: {last_line(error)}") from error


def _is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx") or (node.domain == "com.microsoft" and node.op_type in _ALSO_MICROSOFTS)


class _Step:
    """Runs one node, with Lockstep's translation or else with the converter's."""

    def __init__(self, proto: onnx.NodeProto, graph: "_Graph") -> None:
        self.node, self._graph = Node(proto, graph), graph
        self.last_reader_of: list[str] = []
        self._translate: Callable[[Node], Any] | None = None
        if override := graph.model.overrides.get(proto.output[0]):
            self._translate = lambda node: override(*node.tensors())

    def _first_run(self) -> dict[str, Tensor]:
        node, proto = self.node, self.node.proto
        is_known = _is_standard(proto) and proto.op_type in OPERATORS
        if is_known:
            translate = self._graph.model.translations[proto.op_type].translate
            try:
                results = node.results(translate(node))
            except (UnsupportedNode, RuntimeError) as error:
                if not may_convert(node, error):
                    raise
            else:
                self._translate = translate
                return results
        translate = converted(node, self._graph.model.opsets, is_known=is_known)
        results = node.results(translate(node))
        self._translate = translate
        self._graph.model.converted.add(proto.op_type)
        return results

    def run(self) -> dict[str, Tensor]:
        with _naming(lambda: describe_node(self.node.proto)):
            return self.node.results(self._translate(self.node)) if self._translate else self._first_run()


class _Graph:
    """Computes a graph's constants once, and the rest of its nodes on each call."""

    def __init__(self, graph: onnx.GraphProto, model: "ImportedModel", outer: "_Graph | None" = None) -> None:
        self.model, self.opset, self._outer = model, model.opset, outer
        self._outputs = [value.name for value in graph.output]
        weights = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = [value.name for value in graph.input if outer or value.name not in weights]
        self._own = {*self._inputs, *weights, *(name for node in graph.node for name in node.output)}
        self._uses = Counter(self._outputs)
        needed = []
        for node in reversed(graph.node):
            if any(map(self.is_used, node.output)):
                needed.append(node)
                self._uses.update(names_read(node))
        self._constants: dict[str, Tensor] = {}
        self._values: dict[str, Any] = {}
        computed_on = {*self._outputs, *(n for x in needed if x.op_type != "DequantizeLinear" for n in names_read(x))}
        for name in (weights.keys() & self._uses.keys()) - set(self._inputs):
            with _naming(f"constant {name!r}".__str__):
                self._constants[name] = _weight(onnx.numpy_helper.to_array(weights[name]), name in computed_on)
        varying = [node for node in reversed(needed) if not self._fold(node)]
        self._steps = [_Step(node, self) for node in fuse(varying, self._uses, self._constants)]
        last_readers = {name: step for step in self._steps for name in names_read(step.node.proto)}
        for name in last_readers.keys() - self._outputs:
            last_readers[name].last_reader_of.append(name)
        for name in self._constants.keys() - last_readers.keys() - set(self._outputs):
            del self._constants[name]

    def _fold(self, node: onnx.NodeProto) -> bool:
        """Computes a node now if it gives the same on every call, and says whether it did."""
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        is_overridden = node.output[0] in self.model.overrides
        if has_subgraph or is_overridden or node.op_type.startswith(_RANDOM):
            return False
        if is_constant := all(map(self.is_constant, names_read(node))):
            self._constants.update(_Step(node, self).run())
        return is_constant

    def is_used(self, name: str) -> bool:
        return bool(name) and name in self._uses

    def is_constant(self, name: str) -> bool:
        return self._outer.is_constant(name) if self._outer and name not in self._own else name in self._constants

    def tensor(self, name: str) -> Tensor:
        if self._outer and name not in self._own:
            return self._outer.tensor(name)
        return self._constants[name] if name in self._constants else self._values[name]

    static = tensor

    def subgraph(self, graph: onnx.GraphProto) -> Subgraph:
        return _Graph(graph, self.model, self)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = self._values = dict(zip(self._inputs, inputs, strict=True))
        try:
            for step in self._steps:
                values.update(step.run())
                for name in step.last_reader_of:
                    values.pop(name, None)
            return [self.tensor(name) for name in self._outputs]
        finally:
            values.clear()


def _weight(array: Array, is_computed_on: bool) -> Tensor:
    # Codes of 4 bits or float8 are exact in float32, which serves if they are only dequantized.
    return from_array(array if is_computed_on or has_dtype(array.dtype.name) else array.astype(np.float32))


class ImportedModel:
    """Walks an ONNX graph on each call. It returns one tensor, or a list if the model has several outputs.

    `overrides` maps a node's first output to a function that is called in its place. `translations` replace the usual
    ones of their operator types.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        overrides: Mapping[str, Callable[..., Tensor]] | None = None,
        translations: Mapping[str, Translation] | None = None,
    ) -> None:
        self.translations = {**OPERATORS, **(translations or {})}
        if model.functions:
            with _naming(lambda: "its functions"):
                model = onnx.inliner.inline_local_functions(model, convert_version=True)
        self.opset, self.opsets, self.overrides = opset_of(model), list(model.opset_import), overrides or {}
        # These are the operator types that went to onnx2pytorch.
        self.converted: set[str] = set()
        self._graph = _Graph(model.graph, self)

    def __call__(self, *inputs: Tensor) -> Any:
        # A view would leave undone the copying that every other engine does.
        outputs = [
            y.contiguous() if isinstance(y, torch.Tensor) and not y.is_contiguous() else y for y in self._graph(inputs)
        ]
        return outputs[0] if len(outputs) == 1 else outputs
