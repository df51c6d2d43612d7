"""How fast and how sure `history` is: `.venv/bin/python benchmarks/history.py REPORT`, when idle.

REPORT is any report of several backends, such as that of `make bench-all`. It is copied 1,000 times with noisy ratios
and one step. docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import json
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from lockstep._schema.files import read_report
from lockstep._stats.steps import find_steps

_REPORTS, _STEP_AT, _STEP, _MOST_S = 1000, 617, 1.1, 30
_SERIES, _LENGTH = 400, 60


def _write_reports(source: Path, folder: Path) -> None:
    report, random = read_report(source), np.random.default_rng(0)
    ratios = [(x.vs_reference, x.vs_reference.ratio) for case in report.cases for x in case.results if x.vs_reference]
    for day in range(_REPORTS):
        for index, (speed, ratio) in enumerate(ratios):
            speed.ratio = ratio * random.lognormal(0, 0.02) * (_STEP if day >= _STEP_AT and not index else 1)
        report.created = (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)).isoformat()
        (folder / f"{day}.json").write_text(report.model_dump_json(), encoding="utf-8")


def _simulate(noise: float) -> None:
    random, exact, near, false = np.random.default_rng(1), 0, 0, 0
    for _ in range(_SERIES):
        flat, at = random.lognormal(0, noise, _LENGTH), random.integers(10, _LENGTH - 10)
        places = [index for index, _ in find_steps([*flat[:at], *flat[at:] * _STEP])]
        exact, near = exact + (places == [at]), near + (len(places) == 1 and abs(places[0] - at) <= 2)
        false += bool(find_steps([*flat]))
    found = f"{exact} steps at the right report and {near} within two of it, and {false} in the flat series"
    print(f"with {noise:.0%} of noise, of {_SERIES}: {found}", flush=True)


def main() -> int:
    for noise in (0.01, 0.02, 0.05):
        _simulate(noise)
    with tempfile.TemporaryDirectory() as folder:
        _write_reports(Path(sys.argv[1]), Path(folder))
        size, began = sum(path.stat().st_size for path in Path(folder).iterdir()), time.monotonic()
        command = [sys.executable, "-m", "lockstep", "history", folder, "--json"]
        series = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["series"]
        seconds = time.monotonic() - began
    steps = [step["report"] for one in series for step in one["steps"]]
    print(f"{_REPORTS} reports, {size / 1e6:.0f} MB and {len(series)} series: {seconds:.1f} s, with steps at {steps}")
    return int(seconds > _MOST_S or steps != [_STEP_AT])


if __name__ == "__main__":
    sys.exit(main())
