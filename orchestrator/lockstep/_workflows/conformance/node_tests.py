"""Loads ONNX's node tests, and judges whether an engine's outputs pass one."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lockstep._base.errors import UsageError, choices
from lockstep._base.text import shape_text
from lockstep._onnx.graph import Graph
from lockstep_proto._tensors import Array

RTOL, ATOL = 1e-3, 1e-5
_DTYPES = ("float32", "int64", "int32", "int8", "uint8", "bool")


@dataclass(frozen=True)
class NodeTest:
    name: str
    operator: str
    model: onnx.ModelProto
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]

    @property
    def is_random(self) -> bool:
        """Says whether the test is random with its inputs. A Dropout whose ratio is 0 is not."""
        model = copy.deepcopy(self.model)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in self.inputs.items())
        return bool(Graph(model).random_tensors)


def _named(values: Sequence[onnx.ValueInfoProto], arrays: Sequence[Any]) -> dict[str, Array]:
    return {value.name: np.asarray(array) for value, array in zip(values, arrays, strict=True)}


def node_tests(operators: Sequence[str]) -> list[NodeTest]:
    """Returns the tests of these operators, in any letter case, or else of all."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # Some tests overflow on purpose.
        collected = collect_testcases()
    tests = []
    for test in collected:
        assert test.model and test.data_sets
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        is_plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in _DTYPES for x in (*inputs, *outputs))
        if is_plain and "_expanded" not in test.name:
            arrays = _named(graph.input, inputs), _named(graph.output, outputs)
            tests.append(NodeTest(test.name, graph.node[0].op_type, test.model, *arrays))
    known = {test.operator.lower(): test.operator for test in tests}
    for name in operators:
        if name.lower() not in known:
            raise UsageError(f"--operator {name}: it has no node test: {choices(name.title(), sorted(known.values()))}")
    wanted = {name.lower() for name in operators} or known
    return sorted((test for test in tests if test.operator.lower() in wanted), key=lambda t: (t.operator, t.name))


def canary(number: int) -> NodeTest:
    """Returns a test that any engine passes. Each number gives other code, so that none is found in a cache."""
    x = np.arange(-2, number + 2, dtype=np.float32)
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "canary", values[:1], values[1:])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 14)])
    return NodeTest("canary", "Relu", model, {"x": x}, {"y": np.maximum(x, 0)})


def wrong_form(test: NodeTest, outputs: Mapping[str, Array]) -> str | None:
    for name, expected in test.expected.items():
        if name not in outputs:
            return f"output {name!r} is missing"
        if outputs[name].shape != expected.shape:
            return f"output {name!r} has the shape {shape_text(outputs[name].shape)}, not {shape_text(expected.shape)}"
        if outputs[name].dtype != expected.dtype:
            return f"output {name!r} is {outputs[name].dtype}, not {expected.dtype}"
    return None


def wrong_values(test: NodeTest, outputs: Mapping[str, Array]) -> str | None:
    for name, expected in test.expected.items():
        output = outputs[name]
        is_float = expected.dtype.kind == "f"
        off = ~np.isclose(output, expected, RTOL, ATOL, equal_nan=True) if is_float else output != expected
        if off.any():
            index = tuple(int(i) for i in np.argwhere(off)[0])
            first = f"the first at {list(index)}: {output[index]!s} for {expected[index]!s}"
            return f"output {name!r}: {off.sum()} of {off.size} values differ, {first}"
    return None
