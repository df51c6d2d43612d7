"""Lockstep's own kernels, on seeded random shapes and on special values."""

import gzip
import platform
import shutil
import subprocess

import numpy as np
import pytest
from scipy import special

from generated import random_graph
from support import CASES, ROOT, Graph, assert_all_agree, engine_python, given

ENGINES = ROOT / "services" / "lockstep_services" / "engines"


def assert_scheduled(outcome, label="tvm-lockstep"):
    assert_all_agree(outcome)
    assert (outcome.results[label]["schedules"], outcome.results[label]["notes"]) == ("lockstep", [])


def kinds(outcome):
    return [operator["kind"] for operator in outcome.results["tvm-lockstep"]["profile"]]


@pytest.mark.parametrize("count", [10, pytest.param(30, marks=pytest.mark.full)])
@pytest.mark.parametrize("seed", range(12))
def test_kernels_change_nothing_but_rounding(lockstep, tmp_path, seed, count):
    # SSE has four lanes, as NEON does.
    cpus = ["", ":mcpu=nehalem", ":mcpu=haswell"] if platform.machine() == "x86_64" else [""]
    backend, model = f"tvm-lockstep{cpus[seed % len(cpus)]}", random_graph(seed, count).save(tmp_path / "m.onnx")
    # Some random graphs cancel to almost nothing, so a difference above 1e-5 is judged by their measured rounding.
    outcome = lockstep.run(model, "onnxruntime", backend, flags=["--threads", 2 + seed % 2])
    assert_scheduled(outcome, backend)


@pytest.mark.full
@pytest.mark.parametrize(("version", "refused"), [("0.25.0.post1", ["ConvTranspose"]), ("0.26.0", [])])
def test_on_each_release(lockstep, tmp_path, version, refused):
    model = random_graph(0, 30, without=refused).save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, f"tvm@{version}:stock", f"tvm-lockstep@{version}")
    assert_scheduled(outcome, f"tvm-lockstep@{version}")


def test_a_split_and_a_concatenation_between_convolutions_move_nothing(lockstep, tmp_path):
    g = Graph()

    def layer(x, channels, filters, side):
        y = g.Conv(x, g.weights(filters, channels, side, side), pads=[side // 2] * 4)
        return g.Mul(y, g.Sigmoid(y))

    first, second = g.Split(layer(g.input("x", 1, 4, 16, 16), 4, 64, 1), axis=1, num_outputs=2, outputs=2)
    joined = g.Concat(first, second, g.Add(second, layer(second, 32, 32, 3)), axis=1)
    g.output(g.GlobalAveragePool(layer(g.Mul(joined, g.Sigmoid(joined)), 96, 16, 1)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--profile"])
    assert_scheduled(outcome)
    assert not {"copy", "transpose"} & {*kinds(outcome)}


def test_winograd_keeps_nan_and_infinities_in_their_places(lockstep, tmp_path):
    g = Graph()
    g.output(g.Conv(g.input("x", 1, 32, 23, 22), g.weights(48, 32, 3, 3), pads=[1] * 4))
    x = g.random.standard_normal((1, 32, 23, 22), np.float32)
    x[0, 3, 5, 6], x[0, 31, 22, 0], x[0, 0, 12, 15], x[0, 9, 13, 16] = np.nan, np.inf, -np.inf, np.inf
    np.savez(tmp_path / "x.npz", x=x)
    flags = ["--inputs", "x.npz", "--profile", "--save-outputs"]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime:optimize=false", "tvm-lockstep", flags=flags)
    assert "conv_winograd" in kinds(outcome)
    wanted, found = ([*np.load(outcome.folder / one["outputs_file"]).values()] for one in outcome.case["results"])
    assert 0 < np.isfinite(wanted).mean() < 0.98
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_negation_of_a_comparison_holds_for_nan(lockstep, tmp_path):
    g = Graph()
    x, bounds = g.input("x", 2, 2), np.float32([[1, 2], [np.nan, 3]])
    g.output(*(g.Not(compare(x, bounds)) for compare in (g.Equal, g.Less, g.GreaterOrEqual)))
    np.savez(tmp_path / "x.npz", x=np.float32([[1, 0], [5, np.nan]]))
    flags = ["--inputs", "x.npz"]
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=flags))


def test_vector_functions_keep_their_accuracy_over_the_whole_range(lockstep, tmp_path):
    sizes = np.concatenate([np.linspace(0, 110, 40001), np.geomspace(1e-30, 1e38, 9999), [np.inf, np.nan]])
    x, g = np.float32([*sizes, *-sizes]), Graph()
    g.input("x", len(x))
    wide = np.float64(x)
    with np.errstate(all="ignore"):
        wanted = {"Exp": np.exp(wide), "Sigmoid": special.expit(wide), "Tanh": np.tanh(wide), "Erf": special.erf(wide)}
        wanted = {name: np.float32(values) for name, values in wanted.items()}
    for name in wanted:
        g.output(getattr(g, name)("x"), name=name)
    np.savez(tmp_path / "x.npz", x=x)
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "tvm-lockstep", flags=["--inputs", "x.npz", "--save-outputs"])
    found = np.load(outcome.folder / outcome.results["tvm-lockstep"]["outputs_file"])
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=6e-7, atol=1.2e-38, err_msg=name)
    assert (np.abs(found["Erf"][np.abs(x) > 4.5]) == 1).all()


BROKEN_KERNEL = """
import sys, onnx, pathlib, tvm
from lockstep_services.engines.tvm import importing, targets
from lockstep_services.engines.tvm_lockstep import compiler
from lockstep_services.engines.tvm_lockstep.kernels import sliding, sliding_planes

def write(self, code):
    {fault}
# Which of the two does the pooling depends on the width of this CPU's vectors.
sliding.SlidingWindows.write = sliding_planes.SlidingPlanes.write = write
cpu = targets._cpu("host", None, 1)
target = targets.Target("host", cpu, "", cpu.target, "m.tar", tvm.support.tar.tar)
module = importing.import_model(onnx.load("m.onnx"))
outcome = compiler.compile_kernels(module, pathlib.Path("m.tar"), target, {{}})
print(*(name for name, _ in outcome.failures))
"""


@pytest.mark.parametrize("fault", ["raise ValueError", "code.constant(1, 4).intrinsic('nonsense')"])
def test_a_kernel_that_fails_costs_only_itself(tmp_path, fault):
    g = Graph()
    g.output(g.Conv(g.MaxPool(g.input("x", 1, 8, 9, 9), kernel_shape=[2, 2]), g.weights(16, 8, 1, 1)))
    g.save(tmp_path / "m.onnx")
    command = [engine_python("tvm-lockstep"), "-c", BROKEN_KERNEL.format(fault=fault)]
    paths = {"PYTHONPATH": f"{ROOT / 'services'}:{ROOT / 'proto'}"}
    done = subprocess.run(command, cwd=tmp_path, env=paths, capture_output=True, text=True, check=False)
    assert done.stdout == "max_pool\n", done.stderr
    assert b"lockstep_kernel_conv" in gzip.decompress((tmp_path / "m.tar").read_bytes())


def test_a_clip_between_convolutions_is_fused(lockstep, tmp_path):
    g = Graph()
    x = g.Clip(g.Conv(g.input("x", 1, 8, 9, 9), g.weights(16, 8, 1, 1)), 0.0, 0.5)
    g.output(g.Conv(x, g.weights(16, 1, 3, 3), group=16))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--profile"])
    assert_all_agree(outcome)
    assert "conv_maximum_minimum" in kinds(outcome)


@pytest.mark.parametrize("backend", ["tvm-lockstep", pytest.param("tvm-lockstep@0.25.0.post1", marks=pytest.mark.full)])
def test_a_long_float16_sum_keeps_its_digits(lockstep, tmp_path, backend):
    # In float16, a running sum stops growing once it is 2048 times its terms.
    g = Graph()
    image = g.Conv(g.Abs(g.input("x", 1, 512, 6, 6, dtype="float16")), np.full((16, 512, 3, 3), 0.01, np.float16))
    image = g.Conv(g.Relu(image), np.full((16, 16, 1, 1), 0.1, np.float16))
    rows = g.MatMul(g.Abs(g.input("y", 2, 8192, dtype="float16")), np.full((8192, 8), 0.01, np.float16))
    g.output(g.GlobalAveragePool(image), rows)
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", backend, flags=["--tolerance", 2e-3])
    assert_all_agree(outcome)
    assert [output["dtype"] for output in outcome.results[backend]["outputs"]] == ["float16"] * 2


@pytest.mark.parametrize("others", [[], ["tvm"]])
def test_a_fault_in_a_kernel_is_blamed_on_lockstep(lockstep, dense, tmp_path, others):
    engines = tmp_path / "engines"
    shutil.copytree(ENGINES / "tvm", engines / "tvm", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ENGINES / "tvm_lockstep", engines / "tvm-lockstep", ignore=shutil.ignore_patterns("__pycache__"))
    with (engines / "tvm-lockstep" / "kernels" / "vector_math.py").open("a") as source:
        source.write("\ntanh = erf\n")
    outcome = lockstep.run(dense, "onnxruntime", *others, "tvm-lockstep", env={"LOCKSTEP_ENGINE_PATH": engines})
    assert outcome.code == 1, outcome
    assert outcome.case["evidence"] == [
        "tvm-lockstep is wrong by Lockstep's own fault: tvm itself agrees with onnxruntime"
    ]


def test_a_fault_of_tvms_importer_is_not(lockstep):
    case = "resize-fractional-nearest"
    outcome = lockstep.run(
        CASES / case / "model.onnx", "onnxruntime", "tvm-lockstep", "tvm", flags=given(case, expected=False)
    )
    assert outcome.code == 1
    kinds = {one["kind"] for one in outcome.case["diagnostics"]}
    assert not kinds & {"own_fault", "outvoted"}, "the two share one importer, and so one vote"


def test_a_window_that_is_wider_than_the_registers(lockstep, tmp_path):
    g = Graph()
    x = g.Neg(g.input("x", 2, 20, 45))
    g.output(g.Conv(x, g.weights(20, 1, 33), group=20, pads=[16, 3], strides=[2]))
    g.output(g.MaxPool(x, kernel_shape=[12], pads=[5, 2], strides=[4], ceil_mode=1))
    g.output(g.AveragePool(x, kernel_shape=[13], pads=[6, 6]))
    assert_scheduled(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep"))


def test_a_constant_index_and_an_embedding_copy_nothing(lockstep, tmp_path):
    g = Graph()
    x = g.Add(g.Gather(g.weights(30, 3, 8), g.input("ids", 5, dtype="int64")), 1.0)
    g.output(g.Mul(g.Gather(x, np.int64(0), axis=1), g.Gather(x, np.int64(-1), axis=1)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--profile"])
    assert_scheduled(outcome)
    operators = outcome.results["tvm-lockstep"]["profile"]
    assert {"lookup_add", "multiply"} <= {*kinds(outcome)}
    assert sum(one["calls"] for one in operators if "take" in one["kind"] or "copy" in one["kind"]) == 1
