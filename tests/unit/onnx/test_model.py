import tracemalloc

import numpy as np
import onnx
import pytest

from lockstep._base.errors import UsageError
from lockstep._onnx.model import load_model
from support import Graph


def field(number, payload):
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


@pytest.mark.parametrize(("depth", "padding"), [(30, 0), (31, 0), (200, 0), (5000, 70_000)])
def test_graphs_nest_thirty_deep(dense, depth, padding):
    graph = field(2, b"x" * padding)
    for _ in range(depth):  # by hand, since protobuf builds nothing deeper than it reads
        graph = field(1, field(5, field(6, graph)))
    dense.write_bytes(dense.read_bytes() + field(7, graph))
    if depth == 30:
        assert load_model(dense).outputs == ("y",)
    else:
        with pytest.raises(UsageError, match="deeper than the limit of 30"):
            load_model(dense)


def test_large_weights_are_stepped_over_and_damage_among_them_is_still_found(tmp_path):
    graph = Graph()
    inline = onnx.numpy_helper.from_array(np.ones((2048, 2048), np.float32))
    graph.output(
        graph.MatMul(graph.MatMul(graph.input("x", 1, 2048), graph.Constant(value=inline)), graph.weights(2048, 7000))
    )
    data = graph.save(path := tmp_path / "m.onnx").read_bytes()
    tracemalloc.start()
    model = load_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.graph.dimensions(model.outputs[0]) == [1, 7000]
    assert peak < 4 << 20
    for end in (100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:end])
        with pytest.raises(UsageError, match="truncated"):
            load_model(path)


def test_external_data_behind_a_link_must_lie_with_the_model(tmp_path):
    graph = Graph()
    graph.output(graph.MatMul(graph.input("x", 1, 32), graph.weights(32, 32)))
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    graph.save(tmp_path / "blobs" / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert len(load_model(tmp_path / "snapshot" / "m.onnx").files) == 2
    (tmp_path / "blobs" / "m.data").rename(tmp_path / "secret")
    (tmp_path / "blobs" / "m.data").symlink_to(tmp_path / "secret")
    with pytest.raises(UsageError, match="a link to a file outside the model's folder"):
        load_model(tmp_path / "blobs" / "m.onnx")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "no ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_files_that_are_no_model(dense, spoil, message):
    dense.write_bytes(spoil(dense.read_bytes()))
    with pytest.raises(UsageError, match=message):
        load_model(dense)


def test_external_data_must_lie_in_the_models_folder(dense):
    model = onnx.load(dense)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../secret")
    dense.write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="does not lie inside its folder"):
        load_model(dense)
