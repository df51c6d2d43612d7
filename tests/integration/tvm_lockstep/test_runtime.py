"""A library is timed and exported with TVM's runtime alone."""

import subprocess

import numpy as np

from support import Graph, assert_all_agree, engine_python


def test_the_compiler_is_no_part_of_the_memory_or_of_an_export(lockstep, tmp_path):
    g = Graph()
    # New weights keep the first run out of the cache. Sorting is in a library of its own.
    g.output(g.TopK(g.MatMul(g.input("x", 4, 16), np.random.default_rng().normal(size=(16, 8))), [3], outputs=2)[0])
    model = g.save(tmp_path / "m.onnx")
    for is_cached in (False, True):
        outcome = lockstep.run(model, "tvm", "tvm-lockstep", flags=["--export", "deploy"])
        assert_all_agree(outcome)
        with_compiler, ours = outcome.case["results"]
        assert (ours["compile_cached"], ours["peak_rss_mb"] < with_compiler["peak_rss_mb"] / 2) == (is_cached, True)
    command = [engine_python("tvm-lockstep"), "-I", "-X", "importtime", tmp_path / "deploy/tvm-lockstep/run.py"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert ("tvm_ffi" in imports, "tvm" in imports) == (True, False)


def test_an_operator_that_tvm_writes_in_python_still_runs(lockstep, tmp_path):
    g = Graph()
    g.output(g.Unique(g.Floor(g.input("x", 40))))
    assert_all_agree(
        lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--export", "deploy"])
    )
