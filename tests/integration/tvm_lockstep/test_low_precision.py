"""Weights of 4 and 8 bits, and products in bfloat16."""

import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from generated import epilogue, new_input, pick, random_graph
from lockstep_common.host import cpu_features
from support import ROOT, Graph, assert_all_agree, engine_python

ENGINES = ROOT / "services" / "lockstep_services" / "engines"
# This does what the instruction does, for a CPU that lacks it.
EMULATION = """
def add_products(left, total, factors, weights):
    for half in (lambda word: word & -0x10000, lambda word: word << 16):
        total = half(factors).bits_as("float32").times_plus(half(weights).bits_as("float32"), total)
    return total
"""


def kinds(result):
    return [operator["kind"] for operator in result["profile"]]


def n_bits(g, x, depth, columns, bits, block, zeros):
    blocks = -(-depth // block)
    codes = g.random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
    scales = g.random.uniform(-1, 1, columns * blocks) / depth**0.5 / 2**bits
    points = {
        "none": "",
        "packed": g.random.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8),
        "float": g.random.uniform(0, 2**bits, columns * blocks),
    }[zeros]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    y = g.MatMulNBits(x, codes, scales, points, "", pick(g, "", g.weights(columns)), **attributes)
    g.nodes[-1].domain = "com.microsoft"
    return y


def save_with_ort_operators(g, outputs, path):
    model = g.model()
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in outputs.items())
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_matmul_n_bits_in_every_form(lockstep, tmp_path, seed):
    g, outputs = Graph(21, seed), {}
    for bits, zeros in ((4, "none"), (4, "packed"), (4, "float"), (8, "none"), (8, "packed")) * 2:
        rows, depth, columns = pick(g, 1, 1, 2, 3, 13), pick(g, 32, 40, 96, 160), pick(g, 1, 7, 32, 100)
        y = n_bits(g, new_input(g, 1, rows, depth), depth, columns, bits, pick(g, 16, 32, 128), zeros)
        outputs[epilogue(g, y)] = 1, rows, columns
    model = save_with_ort_operators(g, outputs, tmp_path / "m.onnx")
    outcome = lockstep.run(model, "onnxruntime", "tvm-lockstep", flags=["--profile", "--tolerance", 1e-5])
    assert_all_agree(outcome)
    assert all(kind.startswith("narrow_matmul") for kind in kinds(outcome.results["tvm-lockstep"]))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
def test_dequantized_weights_stay_narrow_in_the_library(lockstep, tmp_path, dtype):
    g, limits = Graph(21), ml_dtypes.iinfo(dtype)

    def weights(shape, scales, **attributes):
        codes, zeros = (g.random.integers(limits.min, limits.max + 1, one).astype(dtype) for one in (shape, scales))
        return g.DequantizeLinear(codes, g.random.uniform(0.5, 1, scales) / limits.max / 30, zeros, **attributes)

    x = g.MatMul(g.input("x", 1, 1024), weights((1024, 1024), (16, 1024), axis=0, block_size=64))
    x = g.Gemm(x, weights((1000, 1024), (1000,), axis=0), g.weights(1000), transB=1)
    g.output(g.MatMul(g.Tile(x, [5, 1]), weights((1000, 9), (32, 9), axis=0, block_size=32)))
    # Blocks across the columns have no kernel.
    g.output(g.MatMul(g.input("y", 3, 6), weights((6, 8), (6, 2), axis=1, block_size=4)))
    flags = ["--profile", "--export", "deploy", "--tolerance", 1e-5]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime:optimize=false", "tvm-lockstep", flags=flags)
    assert_all_agree(outcome)
    assert sum(kind.startswith("narrow_matmul") for kind in kinds(outcome.results["tvm-lockstep"])) == 3
    assert (tmp_path / "deploy/tvm-lockstep/model.so").stat().st_size < 2**21 * limits.bits / 8 + 400_000


def test_a_weight_at_its_zero_point_takes_nothing_from_a_large_value(lockstep, tmp_path):
    g = Graph(21)
    codes = g.random.integers(0, 16, (64, 32))
    codes[5] = 11
    operands = codes.astype(ml_dtypes.uint4), np.full((2, 32), 0.1), np.full((2, 32), 11, ml_dtypes.uint4)
    g.output(g.MatMul(g.input("x", 1, 64), g.DequantizeLinear(*operands, axis=0, block_size=32)))
    x = g.random.standard_normal((1, 64), np.float32)
    x[0, 5] = 1e12
    np.savez(tmp_path / "x.npz", x=x)
    flags = ["--inputs", "x.npz", "--tolerance", 1e-5, "--quick"]
    assert_all_agree(
        lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime:optimize=false", "tvm-lockstep", flags=flags)
    )


def test_bfloat16_is_unsupported_without_its_instruction(lockstep, dense):
    cpu = ",mcpu=haswell" if "avx512_bf16" in cpu_features() else ""
    outcome = lockstep.run(dense, "onnxruntime", f"half=tvm-lockstep:precision=bf16{cpu}")
    assert outcome.statuses == ["ok", "unsupported"]
    assert "AVX-512 BF16" in outcome.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it links for x86-64")
def test_bfloat16_compiles_to_its_instruction(lockstep, dense, tmp_path):
    backend = "half=tvm-lockstep:precision=bf16,target=linux-x86_64,mcpu=znver4"
    result = lockstep.run(dense, backend, flags=["--export", "deploy"]).results["half"]
    assert (result["fallbacks"], result["options"]["precision"]) == ([], "bf16")
    command = [Path(engine_python("tvm-lockstep")).with_name("objdump"), "-d", tmp_path / "deploy/half/model.so"]
    assert "vdpbf16ps" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def copy_of_the_engine(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ENGINES / "tvm", folder / "tvm", ignore=ignored)
    own = shutil.copytree(ENGINES / "tvm_lockstep", folder / "tvm-lockstep", ignore=ignored)
    builder = own / "builder.py"
    builder.write_text(builder.read_text().replace("self.target.cpu.has_bfloat_products", "True"))
    return own


def test_float32_is_never_timed_in_place_of_a_failed_bfloat16_kernel(lockstep, dense, tmp_path):
    with (copy_of_the_engine(tmp_path / "engines") / "kernels/dot_products.py").open("a") as source:
        source.write("\nadd_products = None\n")
    env = {"LOCKSTEP_ENGINE_PATH": tmp_path / "engines"}
    outcome = lockstep.run(dense, "onnxruntime", "half=tvm-lockstep:precision=bf16", env=env)
    assert outcome.statuses == ["ok", "unsupported"]
    assert "bfloat16 failed" in outcome.results["half"]["message"]


def test_bfloat16_rounds_only_as_that_type_does(lockstep, tmp_path):
    env = None
    if "avx512_bf16" not in cpu_features():
        env = {"LOCKSTEP_ENGINE_PATH": tmp_path / "engines"}
        with (copy_of_the_engine(tmp_path / "engines") / "kernels/dot_products.py").open("a") as source:
            source.write(EMULATION)
    g = random_graph(1, 10)
    x, weights = (g.random.standard_normal(shape, np.float32) for shape in ((9, 70), (70, 33)))
    g.output(g.MatMul(g.Add(g.Mul(g.input("unused", 1), 0.0), x), weights), name="y")
    flags = ["--profile", "--save-outputs"]
    outcome = lockstep.run(
        g.save(tmp_path / "m.onnx"), "onnxruntime", "half=tvm-lockstep:precision=bf16", flags=flags, env=env
    )
    assert_all_agree(outcome)
    result = outcome.results["half"]
    assert {"bfloat_conv", "bfloat_matmul"} <= {"_".join(kind.split("_")[:2]) for kind in kinds(result)}
    rounded = [one.astype(ml_dtypes.bfloat16).astype(np.float64) for one in (x, weights)]
    np.testing.assert_allclose(
        np.load(outcome.folder / result["outputs_file"])["y"], rounded[0] @ rounded[1], atol=1e-5
    )
