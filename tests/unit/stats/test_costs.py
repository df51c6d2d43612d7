import numpy as np
import pytest

from lockstep._stats.costs import LOAD, MEMORY
from lockstep._stats.gates import standing
from lockstep._stats.growth import Stretch, is_steady


@pytest.mark.parametrize(
    ("growths_mb", "expected"),
    [
        ([1, 2, 4, 8], True),
        ([30, 2, 4, 8], True),
        ([1, 2, 4, 0], False),
        ([4, 4, 4, 4], False),
        ([0.01, 0.02, 0.04, 0.08], False),
    ],
    ids=["leak", "leak after a warm-up", "full cache", "cache that fills ever more slowly", "too little to tell"],
)
def test_only_growth_at_one_rate_is_steady(growths_mb, expected):
    assert is_steady([Stretch(10, [mb / 2**index] * 2**index) for index, mb in enumerate(growths_mb)]) == expected


def test_a_heap_that_steps_up_now_and_then_is_no_leak_and_hides_none():
    steps = [[0.375], [0, 0.75], [0, 1.125, 0, 0], [0, 0, 0.375, 0, 0, 2.25, 0, 0]]
    assert not is_steady([Stretch(200, turns) for turns in steps])
    leaking = [Stretch(200, [mb + 0.5 for mb in turns]) for turns in steps]
    assert (is_steady(leaking), leaking[-1].mb_per_call) == (True, 0.5 / 200)


@pytest.mark.parametrize(("cost", "count", "noise"), [(MEMORY, 3, 0.005), (LOAD, 12, 0.04)])
def test_a_gate_of_10_percent_fails_a_rise_of_20_and_no_unchanged_backend(cost, count, noise):
    random = np.random.default_rng(0)

    def failures(factor):
        pairs = (random.lognormal(0, noise, (2, count)) for _ in range(100))
        return sum(standing(cost.paired(factor * new, old), 10) == "beyond" for new, old in pairs)

    assert (failures(1.2), failures(1)) == (100, 0)


def test_a_single_load_proves_little():
    found = LOAD.paired([1.3], [1.0])
    assert (found.verdict, found.assumed) == ("unclear", True)
