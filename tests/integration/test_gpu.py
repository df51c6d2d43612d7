"""Runs the engines on a real NVIDIA GPU, and is skipped without one."""

import pytest

import networks
from lockstep_common.gpus import gpus
from support import Graph, assert_all_agree

pytestmark = [pytest.mark.full, pytest.mark.skipif(not gpus(), reason="there is no NVIDIA GPU")]

ON_GPU = ["--device", "cuda"]
GPU_ENGINES = ["onnxruntime", "pytorch", "tvm"]


@pytest.mark.parametrize("network", [networks.convolutional, networks.transformer])
def test_the_engines_and_their_exports_agree(lockstep, tmp_path, network):
    model = network(17).save(tmp_path / "m.onnx")
    # TVM's own schedule for the convolutions fails at a second batch size.
    outcome = lockstep.run(model, *GPU_ENGINES, flags=[*ON_GPU, "--batch-size", 1, "--export", "deploy"])
    assert_all_agree(outcome)
    assert {result["device"] for result in outcome.results.values()} == {gpus()[0].name}


def test_only_a_profile_of_the_gpus_own_times_is_given(lockstep, dense):
    outcome = lockstep.run(dense, *GPU_ENGINES, flags=[*ON_GPU, "--profile"])
    assert [bool(result["profile"]) for result in outcome.results.values()] == [False, True, True]


def outer_sum(path, size):
    """Makes a model whose only large tensor is an inner one, which never leaves the GPU."""
    graph = Graph()
    table = graph.Add(graph.input("rows", size, 1), graph.input("columns", 1, size))
    graph.output(graph.MatMul(table, graph.weights(size, 1)), name="y")
    return graph.save(path)


@pytest.mark.parametrize("engine", ["onnxruntime", "pytorch"])
def test_the_peak_memory_is_that_of_the_gpu(lockstep, tmp_path, engine):
    def peak_mb(size):
        model = outer_sum(tmp_path / f"{size}.onnx", size)
        outcome = lockstep.run(model, engine, flags=[*ON_GPU, "--quick"], out=f"out{size}")
        return outcome.results[engine]["peak_rss_mb"]

    # The larger table takes 1,024 MB.
    assert 900 < peak_mb(2**14) - peak_mb(64) < 2200
