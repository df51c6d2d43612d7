import numpy as np
import onnx
import pytest

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._models.sources import Source
from lockstep._render.sentences import sentence
from lockstep._workload.loading import load_workload
from support import CASES, Graph


def load(path, **settings):
    return load_workload(CaseSpec.of(str(path), **settings), Source(path), None)


@pytest.fixture
def text_model(tmp_path):
    g = Graph()
    ids, types, positions = (g.input(name, "batch", "seq", dtype="int64") for name in ("ids", "types", "positions"))
    flat = g.Cast(g.Reshape(ids, [-1]), to=onnx.TensorProto.INT32)
    g.output(g.Gather(g.weights(500, 8), flat), g.Gather(g.weights(8, 50), ids, axis=1))
    g.output(g.Gather(g.weights(2, 8), types), g.Gather(g.Transpose(g.weights(200, 12)), g.Add(positions, 2)))
    g.output(g.Neg(g.input("attention_mask", "batch", "seq", dtype="int64")), g.Not(g.input("flag", 64, dtype="bool")))
    return g.save(tmp_path / "text.onnx")


def test_indices_stay_inside_the_smallest_table_and_use_all_of_it(text_model):
    sets = load(text_model, shape=ShapeRequest(batch_size=16)).input_sets
    for name, size in {"ids": 50, "types": 2, "positions": 10}.items():
        assert set(np.concatenate([inputs[name] for inputs in sets], None)) == set(range(size))


def test_masks_are_ones_for_timing_and_padded_in_one_set(text_model):
    timed, padded, _ = load(text_model).input_sets
    assert timed["attention_mask"].tolist() == [[1] * 128]
    assert padded["attention_mask"].tolist() == [[1] * 96 + [0] * 32]
    assert set(timed["flag"].view(np.uint8)) == {0, 1}


def test_the_seed_fixes_the_inputs(dense):
    first, again, other = (load(dense, seed=seed).input_sets[0]["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_defaults_are_stated_and_given_sizes_spread_by_name(text_model):
    assert [*map(sentence, load(text_model).notes)] == ["assumed batch=1, seq=128; --dim and --shape change that"]
    workload = load(text_model, shape=ShapeRequest(shapes={"types": (2, 7)}))
    assert workload.input_sets[0]["ids"].shape == (2, 7)
    assert workload.notes == ()


def test_an_image_takes_its_channels_from_the_first_convolution(tmp_path):
    g = Graph()
    g.output(g.Conv(g.input("x", None, None, None, None), g.weights(4, 1, 3, 3)))
    assert load(g.save(tmp_path / "m.onnx")).input_sets[0]["x"].shape == (1, 1, 224, 224)


def test_an_initializer_is_no_input():
    assert list(load(CASES / "weights-listed-as-inputs/model.onnx").input_sets[0]) == ["x"]


def test_an_input_that_sets_an_operator_up_is_not_made_up(tmp_path):
    g = Graph()
    g.output(g.Reshape(g.input("x", 6), g.input("shape", 2, dtype="int64")))
    with pytest.raises(UsageError, match=r"'shape' sets up a Reshape.*--inputs"):
        load(g.save(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (ShapeRequest(shapes={"xx": (1, 32)}), "did you mean 'x'"),
        (ShapeRequest(shapes={"x": (1, 31)}), "takes float32 batchx32"),
        (ShapeRequest(dims={"btch": 2}), "did you mean 'batch'"),
        (ShapeRequest(shapes={"x": (2, 32)}, dims={"batch": 3}), "makes batch 2, but it is 3"),
        (ShapeRequest(shapes={"x": (2, 32)}, batch_size=4), "fixed at 2"),
        (ShapeRequest(batch_size=10**12), "over the limit"),
    ],
)
def test_shapes_that_cannot_be(dense, request_, message):
    with pytest.raises(UsageError, match=message):
        load(dense, shape=request_)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "lacks 'ids'"),
        ({"idz": np.ones((1, 2), int)}, "did you mean 'ids'"),
        ({"ids": np.ones(2, int)}, "the model takes int64"),
        ({"ids": np.full((1, 2), 0.5)}, "do not fit"),
        ({"ids": np.full((1, 2), 2**63, np.uint64)}, "do not fit"),
        ({"ids": np.array([{}], object)}, "plain arrays"),
    ],
)
def test_inputs_that_do_not_fit(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        load(CASES / "token-lookup/model.onnx", sources=(tmp_path / "in.npz",))


def test_a_cast_is_never_silent(dense, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.full((3, 32), 0.1))
    workload = load(dense, sources=(tmp_path / "in.npz",))
    assert [*map(sentence, workload.notes)] == ["rounded 'x' from float64 to float32"]
    assert workload.input_sets[0]["x"].dtype == np.float32
    assert workload.shapes.dims == {"batch": 3}
