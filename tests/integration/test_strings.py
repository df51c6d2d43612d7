"""Models that take strings, as converted pipelines do."""

import json
import subprocess

import numpy as np
import onnx.parser
import pytest

from support import ENGINES, assert_all_agree, engine_python

MODEL = """<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 2]>
g (string[n] words) => (float[n] y) {
    y = ai.onnx.ml.LabelEncoder <keys_strings = ["red", "grün", "a b"], values_floats = [1.0, 2.0, 3.0]> (words)
}"""
WORDS = ["grün", "pink", "a b"]
BACKENDS = ("onnxruntime", "plain=onnxruntime:optimize=false")


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("file", ["in.json", "in.npz", "bytes.npy", "in.txt"])
def test_strings_are_read_from_every_kind_of_file(lockstep, tmp_path, model, file):
    (tmp_path / "in.json").write_text(json.dumps({"words": WORDS}))
    (tmp_path / "in.txt").write_text("\n".join(WORDS))
    np.savez(tmp_path / "in.npz", words=WORDS)
    np.save(tmp_path / "bytes.npy", [word.encode() for word in WORDS])
    outcome = lockstep.run(model, *BACKENDS, flags=["--inputs", file, "--batch-size", 3, "--save-outputs"])
    assert_all_agree(outcome)
    assert np.load(outcome.folder / outcome.results["plain"]["outputs_file"])["y"].tolist() == [2, 0, 3]


def test_generated_strings_are_the_models_own_and_its_export_runs_on_them(lockstep, tmp_path, model):
    outcome = lockstep.run(model, *BACKENDS, flags=["--export", "kept", "--batch-size", 64])
    assert_all_agree(outcome)
    folder = tmp_path / "kept" / "plain"
    subprocess.run(
        [engine_python("onnxruntime"), folder / "run.py", folder / "inputs.npz", tmp_path / "y.npz"], check=True
    )
    assert {*np.load(tmp_path / "y.npz")["y"]} == {0, 1, 2, 3}


def test_an_engine_without_strings_refuses_them(lockstep, model):
    assert lockstep.run(model, *ENGINES).statuses == ["ok"] + ["unsupported"] * 4


def test_numbers_are_no_strings(lockstep, tmp_path, model):
    (tmp_path / "in.json").write_text("[1, 2]")
    outcome = lockstep.run(model, "onnxruntime", flags=["--inputs", "in.json"])
    assert outcome.code == 2
    assert "holds numbers, but the model takes string n" in outcome.text
