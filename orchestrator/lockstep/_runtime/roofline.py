"""Keeps this machine's measured limits in the cache, and raises them when a later measurement is better."""

import contextlib
from pathlib import Path

from lockstep._base.cache import cache_root, fingerprint, locked
from lockstep._base.errors import BackendFailure
from lockstep._base.isolated import call_isolated
from lockstep._schema.measurements import Roofline
from lockstep_common.host import cpu_name
from lockstep_common.topology import cpus_for
from lockstep_proto._blobs import file_sha256

_TIMEOUT_S = 120
_MEASURER = Path(__file__).with_name("machine_limits.py")


def _better(one: Roofline, other: Roofline) -> Roofline:
    """A disturbance can only lower a limit, so the higher of two measurements is the nearer."""
    pairs = zip(one.bandwidths, other.bandwidths, strict=True)
    bandwidths = [max(pair, key=lambda bandwidth: bandwidth.gb_s) for pair in pairs]
    return Roofline(threads=one.threads, gflops=max(one.gflops, other.gflops), bandwidths=bandwidths)


def machine_roofline(threads: int, *, again: bool = False) -> Roofline | None:
    """Returns the limits of the CPUs that a worker with so many threads gets, or None if they cannot be measured."""
    cpus, known = cpus_for(threads), None
    path = cache_root() / "models" / f"roofline-{fingerprint(cpu_name(), cpus, file_sha256(_MEASURER))}.json"
    with contextlib.suppress(BackendFailure, OSError, ValueError), locked(path.name):
        with contextlib.suppress(OSError, ValueError):
            known = Roofline.model_validate_json(path.read_bytes())
        if again or not known:
            found = Roofline(**call_isolated(f"{__package__}.{_MEASURER.stem}:measure", {"cpus": cpus}, _TIMEOUT_S))
            known = _better(known, found) if known else found
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(known.model_dump_json(), encoding="utf-8")
    return known
