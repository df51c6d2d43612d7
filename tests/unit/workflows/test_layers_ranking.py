import pytest

from lockstep._schema.layers import Layer, Layers
from lockstep._workflows.layers.ranking import contenders, rank, settle_first_place
from unit.render.cases import case_of


def ranked(whole, *layers, spread=1.01):
    """Each layer is its count and its two times."""
    rows = [
        Layer(number=n, case=str(n), op_types=[], shapes="", nodes=[], count=count)
        for n, (count, *_) in enumerate(layers, 1)
    ]
    cases = {str(n): case_of({"a": a, "b": b}, spread=spread) for n, (_, a, b) in enumerate(layers, 1)}
    rank(found := Layers(backends=["a", "b"], rows=rows), case_of(dict(zip("ab", whole, strict=True))), cases)
    return found


def test_the_count_and_not_the_ratio_decides_a_share():
    found = ranked((20, 24), (1, 0.1, 1.1), (6, 2, 2.5), (1, 4, 2))
    assert [(row.number, round(row.share, 1)) for row in found.rows] == [(2, 0.5), (3, 0.3), (1, 0.2)]
    assert found.explained == pytest.approx(0.5, abs=0.02)
    assert contenders(found.rows) == []


def test_nothing_is_explained_where_the_whole_model_shows_no_difference():
    assert ranked((20, 20.01), (1, 1, 2)).explained is None


def test_layers_that_may_be_as_large_as_the_first_are_timed_again():
    found = ranked((20, 24), (1, 1, 2), (1, 1, 1.9), (1, 0.1, 0.1), spread=1.1)
    assert [row.number for row in contenders(found.rows)] == [1, 2]


def test_a_row_that_is_first_twice_by_luck_loses_its_place():
    found = ranked((20, 21), (1, 1, 2), (6, 1, 1.3), spread=1.5)
    cases, lucky = {"1": case_of({"a": 1, "b": 2}, spread=1.5)}, [1.3, 1.25, 1.0]

    def time_again(row, _):
        if row.number == 2:
            lucky.pop(0)

    def again():
        return rank(found, None, cases | {"2": case_of({"a": 1, "b": lucky[0]}, spread=1.5)})

    settle_first_place(again, time_again)
    assert [row.number for row in found.rows] == [1, 2]
