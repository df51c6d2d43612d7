import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep._base.errors import BackendFailure
from lockstep._onnx import editing
from lockstep._onnx.model import load_model, load_whole
from lockstep._onnx.normalising.files import fold_file
from lockstep._onnx.picking import pick_outputs
from lockstep._onnx.topology import Topology
from support import Graph

pytestmark = pytest.mark.usefixtures("this_process_cache")
X = np.ones((1, 8), np.float32)


@pytest.fixture
def chain():
    g = Graph()
    x = g.input("x", 1, 8)
    for number in range(12):
        x = g.MatMul(x, g.weights(8, 8), name=f"layer{number}")
    g.output(x)
    return g.model()


def cut(model, folder, name, **options):
    onnx.save(model, folder / "m.onnx", **options)
    return pick_outputs(load_model(folder / "m.onnx"), [name], [])


def result(model):
    return ReferenceEvaluator(load_whole(model)).run(None, {"x": X})[0]


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "size_threshold": 0}])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_cut_computes_the_same_and_keeps_the_order_of_its_weights(chain, tmp_path, is_sorted, options):
    [wanted] = ReferenceEvaluator(chain).run(["layer9_out0"], {"x": X})
    if not is_sorted:
        chain.graph.node.reverse()
    piece = cut(chain, tmp_path, "layer9", **options)
    assert [tensor.name for tensor in piece.graph.proto.initializer] == [f"c{number}" for number in range(10)]
    np.testing.assert_array_equal(result(piece), wanted)


def test_unsorted_nodes_are_walked_in_an_order_in_which_they_can_run(chain):
    chain.graph.node.reverse()
    assert Topology(chain.graph, (), with_dead_ends=False).order == [*range(11, -1, -1)]


def test_sparse_weights_and_text_that_is_not_utf_8_survive_a_cut(tmp_path):
    def sparse(name, indices):
        values = onnx.numpy_helper.from_array(np.float32([5]), name)
        return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.int64(indices)), [1, 8])

    g = Graph()
    constant = g.Constant(sparse_value=sparse("", [[0, 2]]), name="cafe")
    g.output(g.Neg(g.Add(g.Add(g.input("x", 1, 8), constant), "x", name="sum")))
    model = g.model()
    model.graph.node[2].input[1] = "weights"
    model.graph.sparse_initializer.append(sparse("weights", [7]))
    model.ParseFromString(model.SerializeToString().replace(b"\x04cafe", b"\x04caf\xe9"))
    assert result(cut(model, tmp_path, "sum")).tolist() == [[1, 1, 6, 1, 1, 1, 1, 6]]


def test_a_tensor_that_nothing_makes_is_named(chain, tmp_path):
    chain.graph.node[3].input[1] = "missing"
    onnx.save(chain, tmp_path / "m.onnx")
    with pytest.raises(BackendFailure, match=r"malformed.*missing"):
        editing.extract(editing.open_model(load_model(tmp_path / "m.onnx"), with_data=False), ["x"], ["layer9_out0"])


def test_folding_drops_the_shape_arithmetic_and_copies_no_weights(tmp_path):
    g = Graph()
    x = g.MatMul(g.input("x", "batch", 8), g.weights(8, 2048))
    g.output(g.Reshape(x, g.Concat(g.Shape(x, end=1), [2, -1], axis=0)))
    path = g.save(tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (folder := tmp_path / "folded").mkdir()
    fold_file(path, tmp_path, folder, {"x": [1, 8]})
    folded = load_model(folder / "model.onnx", tmp_path)
    assert [node.op_type for node in folded.graph.proto.node] == ["MatMul", "Reshape"]
    assert folded.files[1].path == tmp_path / "weights"
    np.testing.assert_array_equal(result(folded), result(load_model(path)))
