from dataclasses import replace

import pytest

from lockstep._engines import backends
from lockstep._engines.backends import parse_backend
from lockstep._engines.gpu_support import why_no_gpu
from lockstep._workflows import doctor
from lockstep_common.gpus import Gpu

VOLTA, TURING, HOPPER = Gpu("V100", 7.0, 13.0), Gpu("T4", 7.5, 13.0), Gpu("H100", 9.0, 13.0)
OLD_DRIVER = replace(HOPPER, driver_cuda=12.4)


@pytest.mark.parametrize(
    ("backend", "present", "reason"),
    [
        ("tvm", [], "there is no NVIDIA GPU here"),
        ("tvm", [OLD_DRIVER], "it needs CUDA 13.0, and the driver has 12.4: install driver 580 or later"),
        ("pytorch", [VOLTA], "it needs compute capability 7.5 or later, and V100 has 7.0"),
        ("pytorch", [VOLTA, HOPPER], ""),
        ("megengine", [VOLTA], ""),
        ("onnxruntime@1.20.0", [OLD_DRIVER], ""),
    ],
)
def test_a_gpu_is_refused_only_for_what_is_known(backend, present, reason):
    assert why_no_gpu(parse_backend(backend), present) == reason


def test_doctor_checks_each_engine_against_each_gpu(monkeypatch):
    monkeypatch.setattr(doctor, "gpus", lambda: [OLD_DRIVER, HOPPER])
    found = {subject: (level, text) for level, subject, text in doctor._gpus()}
    assert "install driver 580" in found["onnxruntime on cuda:0"][1]
    assert found["onnxruntime on cuda:1"][0] == "ok"
    assert "megengine:jit" in found["megengine on cuda:1"][1]
    assert "tvm-lockstep on cuda:1" not in found


@pytest.mark.parametrize(("present", "is_default"), [([HOPPER], False), ([TURING], True), ([TURING, HOPPER], True)])
def test_megengine_is_a_default_only_for_gpus_that_it_has_code_for(monkeypatch, present, is_default):
    monkeypatch.setattr(backends, "gpus", lambda: present)
    labels = [backend.label for backend in backends.default_backends("cuda:0")]
    assert labels == ["onnxruntime", "pytorch", "tvm", *["megengine"] * is_default]
    assert "megengine" in [backend.label for backend in backends.default_backends("cpu")]
