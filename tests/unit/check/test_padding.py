import numpy as np
import pytest

from lockstep._check.padding import without_padding
from lockstep._onnx.graph import Graph as ModelGraph
from support import Graph

MASK = np.array([[1, 1, 0, 0], [1, 1, 1, 1]])
IDS = np.ones((2, 4), np.int64)


def left_out(inputs, *shape):
    g = Graph()
    for name in inputs:
        g.input(name, "batch", "length", dtype="int64")
    g.output(g.Neg(g.input("x", *shape)), name="y")
    array = np.ones([{"batch": 2, "length": 4, "target": 4}.get(size, size) for size in shape], np.float32)
    return int((without_padding(ModelGraph(g.model()), inputs, "y", array) == 0).sum())


@pytest.mark.parametrize(
    ("shape", "count"),
    [(("batch", "length", 3), 6), (("batch", "length"), 2), (("batch", 4), 0), (("batch", "target", 3), 0)],
)
def test_only_outputs_along_the_sequence_have_padding(shape, count):
    assert left_out({"ids": IDS, "attention_mask": MASK}, *shape) == count


@pytest.mark.parametrize(
    "inputs",
    [{"action_mask": MASK}, {"ids": IDS, "key_padding_mask": MASK}, {"ids": IDS, "mask": MASK[:, [0, 2, 1, 3]]}],
    ids=["no tokens", "other way round", "holes"],
)
def test_other_masks_show_no_padding(inputs):
    assert left_out(inputs, "batch", "length", 3) == 0
