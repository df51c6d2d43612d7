"""What is too large or too deep is refused by name, and what is merely large is handled in parts."""

import io
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from lockstep._base.errors import UsageError
from lockstep._onnx.model import load_model
from lockstep._workload.data.input_sets import read_sets
from support import Graph


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "x=100000x100000x100"], "over the limit of 8 GiB a tensor"),
        (["--batch-size", 10**8], "over the limit of 8 GiB a tensor"),
        (["--shape", "x=" + "x".join("1" * 40)], "has 40 axes, over the limit of 32"),
    ],
)
def test_an_input_past_the_limits_is_refused(lockstep, dense, flags, message):
    outcome = lockstep.run(dense, "onnxruntime", flags=flags)
    assert (outcome.code, message in outcome.text) == (2, True), outcome


def test_a_file_that_only_claims_to_be_huge_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("x.npy", "x.npz"):
        with pytest.raises(UsageError, match="1000000x1000000 is over the limit"):
            read_sets(tmp_path / name, "--inputs")
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(UsageError, match="over the limit of 2 GiB for one ONNX file"):
        load_model(tmp_path / "m.onnx")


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
    assert (model.graph.dimensions(model.outputs[0]), peak < 4 << 20) == ([1, 7000], True)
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


def test_one_wrong_value_is_found_in_an_output_that_is_kept_on_disk(lockstep, tmp_path):
    graph = Graph()
    graph.output(graph.Neg(graph.input("x", 17, 1000, 1000)), name="y")
    np.save(tmp_path / "x.npy", np.ones((17, 1000, 1000), np.float32))
    model, flags = graph.save(tmp_path / "m.onnx"), ["--inputs", "x.npy"]
    outcome = lockstep.run(model, "onnxruntime", "faulty:fault=nan", flags=flags, iterations=1)
    assert "differ in 1 of 17000000 places, the first at [8, 500, 0]: nan against -1" in outcome.text
    assert outcome.results["onnxruntime"]["outputs"][0]["rms"] == pytest.approx(1)
