"""What is too large or too deep is refused by name, and what is merely large is handled in parts."""

import numpy as np
import pytest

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
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


@pytest.mark.full
def test_one_wrong_value_is_found_in_an_output_that_is_kept_on_disk(lockstep, tmp_path):
    graph = Graph()
    graph.output(graph.Neg(graph.input("x", 17, 1000, 1000)), name="y")
    np.save(tmp_path / "x.npy", np.ones((17, 1000, 1000), np.float32))
    model, flags = graph.save(tmp_path / "m.onnx"), ["--inputs", "x.npy"]
    outcome = lockstep.run(model, "onnxruntime", "faulty:fault=nan", flags=flags, iterations=1)
    assert "differ in 1 of 17000000 places, the first at [8, 500, 0]: nan against -1" in outcome.text
    assert outcome.results["onnxruntime"]["outputs"][0]["rms"] == pytest.approx(1)
