"""Second sizes and large values. No engine runs here, so shape inference says what a model accepts."""

import numpy as np
import pytest

from lockstep._config.specs import CaseSpec
from lockstep._models.sources import Source
from lockstep._render.sentences import sentence
from lockstep._schema.verdicts import judge
from lockstep._workload.extra_sets import with_extra_sets
from lockstep._workload.loading import load_workload
from support import Graph
from unit.data.test_generate import graph_of


@pytest.fixture
def load(tmp_path):
    def call(graph, trial=lambda *_: None, **settings):
        path = graph.save(tmp_path / "m.onnx")
        return with_extra_sets(load_workload(CaseSpec.of(path, **settings), Source(path), None), trial)

    return call


def second_shapes(workload):
    return [[array.shape for array in workload.input_sets[index].values()] for index in workload.resized_sets]


def said(workload):
    return " ".join(map(sentence, workload.notes))


def negation(*shape, dtype="float32"):
    return graph_of(lambda g, x: g.Neg(x), *shape, dtype=dtype)


def test_image_sides_change_together_and_channels_stay(load):
    workload = load(graph_of(lambda g, x: g.Conv(x, g.weights(4, 8, 3, 3)), "batch", "c", "h", "w"))
    assert second_shapes(workload) == [[(2, 8, 224, 224)], [(1, 8, 160, 160)]]
    assert "accepts only c=8" in said(workload)


@pytest.mark.parametrize(("pad", "side"), [(0, 223), (20, 160)])
def test_an_image_stays_as_large_as_the_windows_that_pool_it(load, pad, side):
    window = {"kernel_shape": [200, 200], "strides": [200, 200], "pads": [pad] * 4}
    workload = load(graph_of(lambda g, x: g.AveragePool(x, **window), 1, 3, "h", "w"))
    assert second_shapes(workload) == [[(1, 3, side, side)]]


def test_unnamed_dimensions_and_sums_stay_related(load):
    g = graph_of(lambda g, x: g.Add(x, g.input("y", None, None)), "batch", "past")
    g.output(g.Neg(g.input("mask", "batch", "past + 1")))
    assert second_shapes(load(g)) == [[(2, 128), (2, 128), (2, 129)], [(1, 96), (1, 96), (1, 97)]]


def test_sizes_that_the_file_does_not_relate_change_together_if_they_must(load):
    g = graph_of(lambda g, x: g.Neg(x), 1, "past")
    g.output(g.Neg(g.input("mask", 1, "total")))

    def trial(_model, inputs, _accepted):
        return "" if inputs["mask"].size == inputs["x"].size + 1 else "no"

    assert second_shapes(load(g, trial, guesses={"total": 129})) == [[(1, 127), (1, 128)]]


def test_a_fixed_dimension_keeps_no_other_of_its_size_from_being_checked(load):
    workload = load(graph_of(lambda g, x: g.Add(x, g.weights(128)), 1, "rows", "columns"))
    assert second_shapes(workload) == [[(1, 96, 128)]]
    assert "accepts only columns=128" in said(workload)


def test_each_set_has_a_title(load):
    assert load(negation("batch", 4)).titles[-2:] == ("input set 5, with batch=2", "input set 6, of large values")


def test_indices_fit_a_table_of_the_second_size(load):
    g = graph_of(lambda g, x: g.Gather(x, g.input("ids", 999, dtype="int64")), "length")
    assert load(g).input_sets[4]["ids"].max() == 95


def test_a_size_that_the_user_has_set_changes_only_under_thorough(load):
    g = negation("batch", "length")
    assert second_shapes(load(g, batch_size=3)) == [[(3, 96)]]
    assert second_shapes(load(g, batch_size=3, thorough=True)) == [[(2, 128)], [(3, 96)], [(5, 128)], [(3, 129)]]


def test_thorough_draws_more_sets(load):
    usual, thorough = (load(negation(1, 4), thorough=one).input_set_sha256 for one in (False, True))
    assert thorough[: len(usual)] == usual
    assert len({*thorough}) == len(usual) + 6


@pytest.mark.parametrize(
    ("build", "shape", "fixed"),
    [
        (lambda g, x: g.Reshape(x, [1, 2, 2]), ("batch", 4), {"batch": 1}),
        (lambda g, x: g.Add(x, g.weights(1, 128)), (1, "length"), {"length": 128}),
    ],
)
@pytest.mark.parametrize(("thorough", "code"), [(False, 0), (True, 3)])
def test_a_dimension_that_accepts_one_size_is_called_fixed(load, build, shape, fixed, thorough, code):
    workload = load(graph_of(build, *shape), thorough=thorough)
    assert [note.facts["sizes"] for note in workload.notes if note.severity != "note"] == [fixed]
    assert judge(workload.notes).exit_code == code
    assert judge(load(graph_of(build, *shape), thorough=thorough, dims=fixed).notes, strict=True).exit_code == 0


def test_whole_input_sets_are_resized_only_under_thorough_and_keep_their_values(load):
    given = ({"x": np.float32([[1, 2, 3, 4]])},)
    assert load(negation("batch", 4), sources=given).resized_sets == {}
    assert load(negation("batch", 4), sources=given, thorough=True).input_sets[1]["x"].tolist() == [
        [1, 2, 3, 4],
        [2, 3, 4, 1],
    ]


def test_samples_fill_a_second_batch(load, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(20, dtype=np.float32).reshape(5, 4), labels=np.zeros(5, int))
    workload = load(negation("batch", "features"), sources=(tmp_path / "rows.npz",))
    assert [workload.input_sets[index]["x"][:, 0].tolist() for index in workload.resized_sets] == [[0, 4]]
    assert workload.given_sets == 3


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_large_set_overflows_an_exponential(load, dtype):
    workload = load(negation(1, 32, dtype=dtype))
    with np.errstate(over="ignore"):
        assert np.isinf(np.exp(workload.input_sets[workload.large_set]["x"])).any()


def test_the_large_set_makes_up_for_the_models_scaling(load):
    workload = load(graph_of(lambda g, x: g.Div(x, 255.0)))
    assert workload.input_sets[workload.large_set]["x"].std() == pytest.approx(255_000, rel=0.1)


def test_tokens_have_no_large_set(load):
    g = Graph()
    g.output(g.Gather(g.weights(9, 4), g.input("ids", 1, 5, dtype="int64")))
    assert load(g).large_set is None
