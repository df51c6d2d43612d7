"""Views against NumPy's own, and the layout that the graph's builder gives."""

import numpy as np
import pytest

from lockstep_services.engines.tvm_lockstep.graph.builder import Graph
from lockstep_services.engines.tvm_lockstep.graph.nodes import users_of
from lockstep_services.engines.tvm_lockstep.graph.views import Span, View


@pytest.mark.parametrize("seed", range(40))
def test_a_view_has_numpys_elements_and_copies_only_where_numpy_does(seed):
    random = np.random.default_rng(seed)
    base = np.arange(2 * 6 * 1 * 4, dtype=np.float32).reshape(2, 6, 1, 4)
    axes, taken = random.permutation(4).tolist(), [range(6), range(5, -1, -1), range(0, 6, 2), range(1, 5)][seed % 4]
    view = View.of(base).sliced(1, Span(taken.start, len(taken), taken.step)).permuted(axes)
    array = base[:, taken.start : taken.stop if taken.stop >= 0 else None : taken.step].transpose(axes)
    np.testing.assert_array_equal(view.numpy(), array)
    assert [base.flat[view.at([(range(4), index)])] for index in range(array.size)] == [*array.flat]
    for shape in [(array.size,), (2, array.size // 2), (array.size // 4, 1, 2, 2)]:
        found = view.reshaped(shape)
        assert bool(found) == np.shares_memory(array.reshape(shape), base)
        assert not found or (found.numpy() == array.reshape(shape)).all()


def test_transposes_cancel_across_pointwise_operators_slices_and_concatenations():
    g = Graph()
    image = g.permute(g.new("opaque", [], (1, 5, 7, 8)), (0, 3, 1, 2))
    shifted = g.apply("add", g.slice(image, 1, Span(0, 4)), g.constant(np.ones((4, 1, 1), np.float32)))
    joined = g.concat([g.apply("multiply", shifted, g.along("reduce_sum", shifted, [2, 3])), image], 1)
    result = g.permute(g.pad(joined, [(0, 0), (0, 0), (1, 1), (0, 2)], 0), (0, 2, 3, 1))
    assert result.shape == (1, 7, 9, 12)
    assert "permute" not in {node.op for node in users_of([result])}


def test_the_halves_of_a_split_are_joined_again():
    g = Graph()
    x = g.new("opaque", [], (3, 8))
    first, second = g.slice(x, 1, Span(0, 3)), g.slice(x, 1, Span(3, 5))
    assert g.concat([first, second], 1) is x
    assert g.concat([second, first], 1).inputs == (second, first)
