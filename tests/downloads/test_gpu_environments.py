"""Installs the GPU environments, and goes as far with them as is possible without a GPU."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.listening import ListenSettings
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep_proto.benchmark_pb2 import DescribeRequest
from lockstep_proto.benchmark_pb2_grpc import BenchmarkStub
from support import ROOT, TOKEN

pytestmark = pytest.mark.full

ENGINES = ROOT / "services/lockstep_services/engines"
# This prints what `library` needs, and is neither installed on the machine nor loaded.
MISSING = """
lines = subprocess.check_output(["ldd", library], text=True).splitlines()
loaded = pathlib.Path("/proc/self/maps").read_text()
print(*(line.split()[0] for line in lines if "not found" in line and line.split()[0] not in loaded))
"""
PROVIDER = f"""
import pathlib, runpy, subprocess, sys
standalone = runpy.run_path(sys.argv[1])
standalone["load_cuda_libraries"](ort := standalone["import_onnxruntime"]())
library = pathlib.Path(ort.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
{MISSING}"""
TVM_RUNTIME = f"""
import pathlib, runpy, subprocess, sys
runpy.run_path(sys.argv[1])["load_cuda_runtime"]()
import tvm
library = pathlib.Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
{MISSING}"""
POWER = """
import os, runpy, sys, sysconfig
os.environ["CUDA_PATH"] = sysconfig.get_path("purelib") + "/nvidia/cu13"
os.environ["TVM_CUDA_NVRTC_EXTRA_OPTS"] = "-I" + os.environ["CUDA_PATH"] + "/include/cccl"
from tvm.support import nvcc
source = 'extern "C" __global__ void power(float* x) { x[0] = powf(x[0], x[1]); }'
ask = lambda: print(b"lg2.approx" in nvcc.compile_cuda(source, "ptx", "sm_80", compiler="nvrtc"))
ask()
with runpy.run_path(sys.argv[1])["without_fast_math"]():
    ask()
"""


def for_gpu(text):
    return replace(parse_backend(text), gpu=True)


def printed(backend, script, *words):
    python = LocalLauncher(Progress()).build(for_gpu(backend))
    return subprocess.check_output([python, "-c", script, *words], text=True).split()


@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime@1.20.0", "onnxruntime@1.27.0"])
def test_onnxruntime_has_the_libraries_of_its_cuda_provider(backend):
    assert set(printed(backend, PROVIDER, ENGINES / "onnxruntime/standalone.py")) <= {"libcuda.so.1"}


def test_pytorch_loads_its_cuda_libraries():
    script = "import torch; print(torch.version.cuda, torch.backends.cudnn.is_available())"
    assert printed("pytorch", script) == [str(parse_backend("pytorch").engine.cuda.version), "True"]


def test_pytorch_can_build_the_models_of_the_hub():
    script = "import timm, transformers; print(transformers.LlamaForCausalLM.__name__)"
    assert printed("pytorch", script) == ["LlamaForCausalLM"]


def test_onnxruntime_is_described_by_the_version_of_its_gpu_package():
    backend = for_gpu("onnxruntime")
    launcher = LocalLauncher(Progress())
    endpoint = launcher.start(backend, launcher.build(backend), [], ListenSettings(token=TOKEN))
    try:
        with grpc.insecure_channel(endpoint.address.removeprefix("grpc://")) as channel:
            metadata = [("authorization", f"Bearer {TOKEN}")]
            described = BenchmarkStub(channel).Describe(DescribeRequest(), metadata=metadata, timeout=60)
    finally:
        endpoint.stop()
    assert described.version == backend.version


def test_tvm_lacks_only_the_driver():
    assert set(printed("tvm", TVM_RUNTIME, ENGINES / "tvm/standalone.py")) <= {"libcuda.so.1"}


def build_empty_driver(python, folder):
    """TVM compiles kernels only if its CUDA runtime loads, which takes a libcuda.so.1. Any call to this one aborts."""
    [runtime, *_] = Path(python).parents[1].glob("lib/*/site-packages/tvm/lib/libtvm_runtime_cuda.so")
    names = re.findall(r" U (cu[A-Z]\w+)", subprocess.check_output(["nm", "-D", runtime], text=True))
    source = "".join(f"void {name}(void) {{ __builtin_abort(); }}\n" for name in names)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", folder / "libcuda.so.1", "-"], input=source, text=True, check=True
    )


@pytest.fixture
def tvm_for_cuda(tmp_path, monkeypatch):
    launcher, backend = LocalLauncher(Progress()), for_gpu("tvm")
    python = launcher.build(backend)
    build_empty_driver(python, tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    options = ["--option=target=linux-x86_64", "--option=accelerator=cuda", "--option=cuda-arch=sm_80"]
    endpoint = launcher.start(backend, python, options, ListenSettings(token=TOKEN))
    yield f"gpu={endpoint.address}"
    endpoint.stop()


def test_every_model_of_default_compiles_for_a_gpu(lockstep, tmp_path, tvm_for_cuda):
    outcome = lockstep("suite", "default", "-b", tvm_for_cuda, "--export", "deploy", "--out", "out")
    assert outcome.code == 0, outcome
    for case in outcome.report["cases"]:
        [result] = case["results"]
        assert result["export"], result["message"]
        library = (tmp_path / result["export"] / "model.so").read_bytes()
        # NVRTC goes through PTX to machine code, which is an ELF file for machine 190.
        assert re.search(rb"\x7fELF.{14}\xbe\x00", library, re.DOTALL), case["name"]
        assert not any("kept as source" in note for note in result["notes"])
    # Fast math has no correctly rounded division.
    assert b"div_rn" in (tmp_path / "deploy/softmax/gpu/model.so").read_bytes()


def test_a_power_is_not_compiled_with_fast_math():
    # Fast math takes the logarithm of the base itself, with the instruction lg2.approx.
    assert printed("tvm", POWER, ENGINES / "tvm/cuda.py") == ["True", "False"]
