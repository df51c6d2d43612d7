"""Says which ratios need more timing, so that the time goes where it can still change a verdict."""

import math
from enum import IntEnum

from lockstep._stats.ratios import Pairing, speed_verdict

PRECISION = 0.02
# No ratio counts as precise with fewer processes than the first, or as decided with fewer than the second.
WORKERS, FEWEST_WORKERS = 5, 3
# An interval that lies wholly beyond this factor is decided with two processes.
_FAR = 1.25
# Measuring further gains little once the run's own half-width is this share of the allowance for other runs.
_SHARE_OF_ALLOWANCE = 0.6


class Need(IntEnum):
    NOTHING = 0
    PRECISION = 1
    VERDICT = 2


def need_of(pairing: Pairing) -> Need:
    if not (measured := pairing.measured):
        return Need.VERDICT
    found, allowance = pairing.median(), pairing.allowance(measured.centre)
    is_far = (found.low or 0) > _FAR or (found.high or math.inf) < 1 / _FAR
    if pairing.processes < FEWEST_WORKERS - is_far:
        return Need.VERDICT
    is_precise = measured.half_width <= max(math.log1p(PRECISION), _SHARE_OF_ALLOWANCE * allowance)
    if found.verdict == "unclear":
        # Four times the rounds would halve the run's own half-width, but leave the allowance as it is.
        hoped = math.hypot(measured.half_width / 2, allowance)
        could_be_decided = speed_verdict(math.exp(measured.centre - hoped), math.exp(measured.centre + hoped))
        if not is_precise or could_be_decided != "unclear":
            return Need.VERDICT
    return Need.NOTHING if is_precise and pairing.processes >= WORKERS else Need.PRECISION
