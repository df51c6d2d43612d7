"""Random graphs for the tests of kernels, and parts for the graphs that those tests build themselves."""

import itertools
from dataclasses import replace

import onnx

from lockstep._fuzz.focus import Focus
from lockstep._fuzz.generator import generate
from support import Graph

SIZES = [1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 40, 48, 65]
# TVM's importer is right on all of these, and they are defined for any normal inputs.
_KERNELS = Focus(
    operators=frozenset(
        [
            *("Conv", "ConvTranspose", "MatMul", "Gemm", "MaxPool", "AveragePool", "GlobalAveragePool", "Softmax"),
            *("LayerNormalization", "ReduceMean", "ReduceMax", "Transpose", "Reshape", "Slice", "Concat"),
            *("Add", "Sub", "Mul", "Relu", "Gelu", "Sigmoid", "Tanh", "Erf"),
        ]
    ),
    avoided=frozenset(["auto_pad", "ceil_mode", "storage_order", "allowzero", "noop_with_empty_axes"]),
    opsets=[20],
    dtypes={"float32": 1},
    large_sizes=[*SIZES[2:], 197],
    large_share=0.8,
    pattern_share=0.5,
    is_awkward=False,
)


def _has_usual_norms(sample):
    """TVM's own operator does not broadcast its weights, and its variance of a few large values may be negative."""
    for node in (node for node in sample.nodes if node.op_type == "LayerNormalization"):
        x, *weights = (sample.values[name] for name in node.inputs)
        if any(one.shape != x.shape[node.attributes.get("axis", -1) :] or one.size < 5 for one in weights):
            return False
    return True


def _suits(sample):
    # TVM's importer cannot read the empty `perm` of a scalar.
    has_empty_perm = any(len(node.attributes.get("perm", [0])) == 0 for node in sample.nodes)
    return _has_usual_norms(sample) and not has_empty_perm


def random_graph(seed, count, without=()):
    """Returns that many graphs side by side, since compiling one takes hardly longer than compiling ten."""
    g, focus = Graph(20, seed), replace(_KERNELS, operators=_KERNELS.operators - {*without})
    samples = (generate(seed, number, focus) for number in itertools.count())
    for number, sample in enumerate(itertools.islice(filter(_suits, samples), count)):
        part = onnx.compose.add_prefix(sample.model(), f"g{number}_").graph
        g.nodes += part.node
        g.inputs += part.input
        g.initializers += part.initializer
        g.output(*(value.name for value in part.output))
    return g


def pick(g, *choices):
    return choices[g.random.integers(len(choices))]


def new_input(g, *shape, dtype="float32"):
    return g.input(f"x{len(g.inputs)}", *(size if isinstance(size, str) else int(size) for size in shape), dtype=dtype)


def epilogue(g, x):
    return pick(
        g, lambda: x, lambda: g.Relu(x), lambda: g.Gelu(x), lambda: g.Mul(x, g.Sigmoid(x)), lambda: g.Clip(x, 0.0, 0.5)
    )()
