import pytest

from lockstep._schema.report import Layer, Layers
from lockstep._workflows.layers.ranking import contenders, rank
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
