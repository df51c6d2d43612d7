"""Measures whether speed verdicts repeat: `.venv/bin/python benchmarks/repeatability.py [FIGURE...]`, when idle.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import itertools
import math
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import LOCKSTEP, save_chain
from targets import Figure, parse_with_figures, print_figures

from lockstep._schema.files import read_report
from lockstep._schema.measurements import Ratio
from lockstep._workflows.compare.reports import Gates, compare_reports

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulation import simulate

_SIMULATED_RUNS = 400


def _run(folder: Path, *arguments: str) -> Path:
    """Runs a command, unless its report is there already."""
    if not (folder / "report.json").exists():
        done = subprocess.run([*LOCKSTEP, *arguments, "--out", folder], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr + done.stdout[-2000:])
    return folder


def _ends(found: Ratio) -> tuple[float, float]:
    return found.low or 0, found.high or math.inf


def suite(options: argparse.Namespace) -> Iterator[Figure]:
    began, folders, ratios = time.monotonic(), list[Path](), defaultdict[str, list[Ratio]](list)
    for index in range(options.runs):
        if not (folder := options.out / f"ops-{index}").exists():
            time.sleep(max(began + index * 60 * options.minutes / options.runs - time.monotonic(), 0))
        folders.append(_run(folder, "suite", "ops", "--launcher", options.launcher))
        for case in read_report(folder).cases:
            for result in case.results:
                ratios[f"{result.label} on {case.name}"] += [result.vs_reference] if result.vs_reference else []
    pairs = [pair for found in ratios.values() for pair in itertools.combinations(map(_ends, found), 2)]
    apart = sum(one[1] < other[0] or other[1] < one[0] for one, other in pairs)
    yield (
        f"{apart} of {len(pairs)} pairs of intervals do not overlap ({apart / len(pairs):.1%})",
        apart <= 0.03 * len(pairs),
    )
    both = [name for name, found in ratios.items() if {one.verdict for one in found} >= {"faster", "slower"}]
    yield f"both faster and slower: {', '.join(both) or 'none'}", not both
    width = statistics.median(math.sqrt(high / low) - 1 for found in ratios.values() for low, high in map(_ends, found))
    yield f"the median half-width is {width:.1%}", width <= 0.1
    unclear = [one.ratio for found in ratios.values() for one in found if one.verdict == "unclear"]
    far = sum(not 0.85 < ratio < 1 / 0.85 for ratio in unclear)
    yield f"{len(unclear)} of {sum(map(len, ratios.values()))} ratios are unclear, {far} of them beyond 15%", not far
    codes = [compare_reports(old, new, Gates()).exit_code for old, new in itertools.permutations(folders, 2)]
    yield f"compare finds a regression in {sum(map(bool, codes))} of {len(codes)} pairs of these runs", True


def change(options: argparse.Namespace) -> Iterator[Figure]:
    """Runs a model against one with 5% more of the same layers."""
    old, new = (
        save_chain(str(options.out / f"{count}.onnx"), count)
        for count in (options.layers, round(options.layers * 1.05))
    )
    arguments = ["run", old, "-b", "onnxruntime", "-b", f"new=onnxruntime:model={new}"]
    arguments += ["--max-time", "60", "--launcher", options.launcher]
    cases = [read_report(_run(options.out / f"change-{index}", *arguments)).cases[0] for index in range(20)]
    counts = Counter(found.verdict for case in cases if (found := case.results[1].vs_reference))
    call_ms = statistics.median(found.median for case in cases if (found := case.results[0].latency_ms))
    yield f"{dict(counts)}, with calls of {call_ms:.0f} ms", counts["slower"] >= 17


def simulated(_: argparse.Namespace) -> Iterator[Figure]:
    for spread in (0.03, 0.05):
        ends = (_ends(simulate(seed, 20, spread=spread).ratio) for seed in range(_SIMULATED_RUNS))
        share = statistics.fmean(low <= 1 <= high for low, high in ends)
        yield f"coverage at a spread of {spread:.0%}: {share:.1%}", share >= 0.93
    for factor, (call_ms, bursts) in itertools.product((1.2, 1.0), ((1000, False), (1000, True), (200, True))):
        runs = (simulate(seed, call_ms, factor, bursts=bursts, max_slowdown=5) for seed in range(_SIMULATED_RUNS))
        share = statistics.fmean(bool(one.findings) for one in runs)
        title = f"{factor:g} times the time, with calls of {call_ms} ms{' under bursts of load' if bursts else ''}"
        yield f"{title}: {share:.1%} fail --max-slowdown 5", share <= 0.05 if factor == 1 else bursts or share >= 0.95


FIGURES: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    figure.__name__: figure for figure in (suite, change, simulated)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8, help="of the suite")
    parser.add_argument("--minutes", type=float, default=30, help="over which those runs are spread")
    parser.add_argument("--layers", type=int, default=660, help="a multiple of 20 that takes about 50 ms here")
    parser.add_argument("--launcher", default="docker")
    parser.add_argument(
        "--out", type=Path, default=Path("lockstep-results/repeatability"), help="its reports are reused"
    )
    options = parse_with_figures(parser, FIGURES)
    options.out.mkdir(parents=True, exist_ok=True)
    return print_figures(options.figures, lambda name: FIGURES[name](options))


if __name__ == "__main__":
    sys.exit(main())
