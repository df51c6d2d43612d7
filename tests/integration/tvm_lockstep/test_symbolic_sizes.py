"""One library for all batches and lengths."""

import subprocess

import numpy as np
import pytest

from sized_graphs import shape_from, size_of, sized_graph
from support import Graph, assert_all_agree, engine_python

# These lie on both sides of a tile's height and of each width of a vector.
SIZES = [(1, 1), (1, 2), (3, 3), (1, 7), (2, 8), (9, 9), (1, 15), (1, 16), (2, 17), (1, 49), (1, 70)]


def save_inputs(g, folder, sizes):
    folder.mkdir()
    for number, (batch, n) in enumerate(sizes):
        inputs = {}
        for one in g.inputs:
            kind = one.type.tensor_type
            shape = [dim.dim_value or {"batch": batch, "n": n}[dim.dim_param] for dim in kind.shape.dim]
            is_float = kind.elem_type == 1
            inputs[one.name] = (
                g.random.standard_normal(shape, np.float32) if is_float else g.random.integers(0, 9, shape)
            )
        np.savez(folder / f"{number}.npz", **inputs)


def run(lockstep, folder, g, sizes=SIZES, backend="tvm-lockstep", flags=()):
    save_inputs(g, folder / "inputs", sizes)
    outcome = lockstep.run(g.save(folder / "m.onnx"), "onnxruntime", backend, flags=["--inputs", "inputs", *flags])
    assert_all_agree(outcome)
    return outcome.results[backend]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 24))])
def test_one_library_takes_every_size(lockstep, tmp_path, seed):
    backend, flags = (
        ["tvm-lockstep", "tvm-lockstep:mcpu=nehalem"][seed % 4 == 3],
        ["--tolerance", 1e-5, "--threads", 2 + seed % 2],
    )
    result = run(lockstep, tmp_path, sized_graph(Graph(20, seed)), backend=backend, flags=flags)
    assert (result["mix"]["buckets"], result["notes"]) == ([], [])


@pytest.mark.full
@pytest.mark.parametrize("version", ["0.25.0.post1", "0.26.0"])
def test_on_each_release(lockstep, tmp_path, version):
    result = run(lockstep, tmp_path, sized_graph(Graph(20, 1), 2), backend=f"tvm-lockstep@{version}")
    assert result["mix"]["buckets"] == []


def test_a_model_that_treats_the_sizes_differently_gets_a_build_for_each(lockstep, tmp_path):
    g = Graph()
    g.output(g.Slice(g.Tanh(g.input("x", 1, "n")), [0], [8], [1]))
    assert len(run(lockstep, tmp_path, g, [(1, 5), (1, 12)])["mix"]["buckets"]) == 2


def test_an_export_takes_sizes_that_were_never_timed_and_names_its_limits(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", "batch", "n", 8)
    table = g.random.standard_normal((40, 8), np.float32)
    g.output(g.Add(x, g.Slice(table, [0], shape_from(g, size_of(g, x, 1)), [0])), name="y")
    run(lockstep, tmp_path, g, [(1, 5), (2, 12)], flags=["--export", "deploy"])

    def call(*shape):
        np.savez(tmp_path / "x.npz", x=np.ones(shape, np.float32))
        command = [engine_python("tvm-lockstep"), "-I", "deploy/tvm-lockstep/run.py", "x.npz", "y.npz"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stderr

    assert call(7, 40, 8) == ""
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], np.ones((7, 1, 1), np.float32) + table)
    assert "only inputs for which n <= 40" in call(1, 41, 8)
    assert "only inputs for which 1 <= batch" in call(0, 4, 8)


def test_an_index_is_checked_against_a_symbolic_size(lockstep, tmp_path):
    g = Graph()
    g.output(g.Gather(g.input("x", 1, "n"), g.input("at", 2, dtype="int64"), axis=1), name="y")
    (tmp_path / "inputs").mkdir()
    for n in (4, 9):
        np.savez(tmp_path / "inputs" / f"{n}.npz", x=np.arange(n, dtype=np.float32)[None], at=np.array([-1, 3]))
    flags = ["--inputs", "inputs", "--export", "deploy", "--quick"]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=flags)
    assert_all_agree(outcome)
    assert outcome.results["tvm-lockstep"]["mix"]["buckets"] == []
    np.savez(tmp_path / "x.npz", x=np.zeros((1, 3), np.float32), at=np.array([0, 3]))
    command = [engine_python("tvm-lockstep"), "-I", "deploy/tvm-lockstep/run.py", "x.npz"]
    assert (
        "lies outside its tensor"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stderr
    )


def test_dimensions_of_different_names_are_tied_where_the_model_needs_that(lockstep, tmp_path):
    g = Graph()
    g.output(g.MatMul(g.input("x", 5, "n"), g.input("w", "batch", 6)))
    assert run(lockstep, tmp_path, g, [(3, 3), (20, 20)], flags=["--export", "deploy"])["mix"]["buckets"] == []
    np.savez(tmp_path / "x.npz", x=np.ones((5, 9), np.float32), w=np.ones((3, 6), np.float32))
    command = [engine_python("tvm-lockstep"), "-I", "deploy/tvm-lockstep/run.py", "x.npz"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 1


def test_an_einsum_may_broadcast_one_size_against_another(lockstep, tmp_path):
    g = Graph()
    g.output(g.Mul(g.Einsum(g.input("x", "n", 6), g.input("y", "batch", 6), equation="ij,ij->ij"), 2.0))
    run(lockstep, tmp_path, g, [(1, 5), (7, 7)])


def test_a_second_batch_size_is_checked_where_only_symbolic_shapes_import(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", "batch", "n")
    places = g.Cast(g.Range(np.int64(0), size_of(g, x, 1), np.int64(1)), to=1)
    g.output(g.Reshape(g.Add(x, places), shape_from(g, size_of(g, x, 0), -1, 1)))
    model, flags = g.save(tmp_path / "m.onnx"), ["--dim", "n=2..9"]
    assert lockstep.run(model, "tvm:stock", flags=["--quick"], out="stock").statuses == ["unsupported"]
    outcome = lockstep.run(model, "onnxruntime", "tvm-lockstep", flags=flags)
    assert_all_agree(outcome)
    result = outcome.results["tvm-lockstep"]
    assert (result["mix"]["buckets"], result["skipped_sets"], len(result["recompiles"])) == ([], [], 1)
