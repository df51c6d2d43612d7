import pytest

from lockstep._schema.measurements import Bandwidth, Roofline
from lockstep._stats.roofline import roofline_share

LIMITS = Roofline(threads=2, gflops=100, bandwidths=[Bandwidth(bytes=10**6, gb_s=50), Bandwidth(bytes=10**8, gb_s=10)])


@pytest.mark.parametrize(
    ("flops", "size", "least_ms"),
    [(10**9, 10**6, 10), (10**6, 10**7, 0.2), (10**6, 10**9, 100), (0, 1000, 2e-5)],
    ids=["arithmetic", "cache", "memory", "below every measured size"],
)
def test_the_tighter_limit_decides(flops, size, least_ms):
    assert roofline_share(LIMITS, flops, size, 4 * least_ms) == pytest.approx(0.25)
