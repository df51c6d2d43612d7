"""Finds out whether a backend's memory grows with every call."""

import statistics
from collections.abc import Sequence

from lockstep._base.errors import BackendFailure
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.measurements import Round
from lockstep._stats.growth import LEAST_GROWTH_MB, STRETCHES, Stretch, is_steady

_FEWEST_CALLS = 3
# The first stretch takes this long, or up to the second time where memory grows slowly.
_STRETCH_MS, _LONGEST_STRETCH_MS = 250, 2000
_MOST_CALLS = 20_000
# A fast leak is followed until it has taken about this much.
_MOST_GROWTH_MB = 512


def _is_suspect(run: BackendRun) -> bool:
    """Says whether memory grew in the later half of the workers' turns, which leaves their warm-up out."""
    late = (turn for worker in run.loads_by_worker for turn in worker[len(worker) // 2 :])
    return sum(turn.growth_mb for turn in late) >= LEAST_GROWTH_MB


def _call_ms(run: BackendRun, rounds: Sequence[Round]) -> float:
    # Under load and in a generation, a sample is only a part of a call.
    if any(one.latencies_ms for one in rounds):
        return run.first_run_ms
    return statistics.fmean(ms for one in rounds for ms in one.samples_ms)


def _order(run: BackendRun, calls: int) -> list[int]:
    """Every turn makes the same calls, so that turns can be compared. They are spread evenly over the requests."""
    cycle = run.served_requests if run.can_cycle else []
    return [cycle[place * max(len(cycle) // calls, 1) % len(cycle)] for place in range(calls)] if cycle else []


def _stretch(run: BackendRun, calls: int, turns: int) -> Stretch:
    """All turns are equally long. The allocator keeps what a turn needs for a while, so longer ones would grow."""
    assert run.session
    order = _order(run, calls)
    found = [run.session.measure(order=order, samples=1, discard=calls - 1, collect_garbage=True) for _ in range(turns)]
    return Stretch(calls, [one.growth_mb for one in found])


def leak_mb_per_call(run: BackendRun, rounds: Sequence[Round]) -> float | None:
    """Makes ever longer stretches of further calls for as long as memory grows, and returns the rate if it stays."""
    timed = sum(len(one.samples_ms) * one.calls_per_sample for one in rounds)
    if not (run.is_running and run.session and run.prepared and timed >= _FEWEST_CALLS and _is_suspect(run)):
        return None
    call_ms = _call_ms(run, rounds)
    rate_mb = max(sum(turn.growth_mb for turn in run.loads), LEAST_GROWTH_MB) / timed
    wanted_ms = min(max(4 * LEAST_GROWTH_MB / rate_mb * call_ms, _STRETCH_MS), _LONGEST_STRETCH_MS)
    calls = max(round(min(wanted_ms / call_ms, _MOST_GROWTH_MB / 2**STRETCHES / rate_mb, _MOST_CALLS)), 2)
    stretches: list[Stretch] = []
    try:
        while len(stretches) < STRETCHES and is_steady(stretches):
            stretches.append(_stretch(run, calls, 2 ** len(stretches)))
    except BackendFailure as failure:
        run.fail(failure.placed("in further calls, since its memory grows"))
        return None
    return stretches[-1].mb_per_call if is_steady(stretches) else None
