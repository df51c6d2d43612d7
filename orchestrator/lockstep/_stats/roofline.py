"""Says how near a measured time comes to the least that the machine's limits allow."""

from lockstep._schema.measurements import Roofline


def bandwidth_for(roofline: Roofline, size: int) -> float:
    """Returns the GB/s of the largest measured size within this one, since data that is used again stays in a cache."""
    within = [one for one in roofline.bandwidths if one.bytes <= size]
    return (within[-1] if within else roofline.bandwidths[0]).gb_s


def roofline_share(roofline: Roofline, flops: int, size: int, milliseconds: float) -> float:
    return max(flops / roofline.gflops, size / bandwidth_for(roofline, size)) / 1e6 / milliseconds
