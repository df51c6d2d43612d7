import itertools

import numpy as np
import pytest

from lockstep._runner.buckets.sizes import bucket_shapes


def buckets(counts, most, rounds_up=False):
    shapes = [({"x": (1, size)}, count) for size, count in sorted(counts.items())]
    return [one["x"][1] for one in bucket_shapes(shapes, {"x": [1]}, most, rounds_up=rounds_up)]


@pytest.mark.parametrize("seed", range(10))
def test_no_other_buckets_need_less_padding(seed):
    random = np.random.default_rng(seed)
    counts = {int(size): int(random.integers(1, 9)) for size in random.lognormal(3, 1, 10) + 1}

    def padded(sizes):
        return sum(count * min(x for x in sizes if x >= size) for size, count in counts.items())

    others = ([*some, max(counts)] for some in itertools.combinations(counts, 2))
    assert len(found := buckets(counts, 3)) <= 3
    assert padded(found) == min(map(padded, others))


def test_buckets_are_rounded_up_unless_each_size_has_its_own():
    assert buckets({5: 9, 7: 9, 190: 1}, 2, rounds_up=True) == [8, 192]
    assert buckets({5: 9, 190: 1}, 2, rounds_up=True) == [5, 190]
