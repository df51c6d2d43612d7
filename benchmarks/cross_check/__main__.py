"""Measures the cross-check: `.venv/bin/python benchmarks/cross_check [--polygraphy COMMAND]`.

It counts the planted bugs that are found, and the mismatches between right engines. Release 127eb89 and Polygraphy
can judge the same outputs. A run replaces only the results that it repeats. It exits 1 if a figure misses its target.
"""

import argparse
import contextlib
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import results
from bugs import KINDS
from judging import QUIET, SETTINGS, Judges
from parts import planted_bugs, random_graphs
from peers import started_peers
from table import print_results

from lockstep._runtime.pool import ServicePool
from models import MODELS, saved

_PARTS = ("bugs", "engines", "random")


def _measured(part: str, judges: Judges, options: argparse.Namespace) -> Iterator[results.Result]:
    if part == "random":
        seeds = range(options.seed * options.graphs, (options.seed + 1) * options.graphs)
        yield from random_graphs(judges, seeds, options.engines, options.together, options.out)
        return
    for subject in [
        saved(name, options.seed, options.out / f"models-{options.seed}", judges.pool) for name in options.models
    ]:
        if part == "bugs":
            yield from planted_bugs(judges, subject, options.kinds, options.per_kind, options.seed, options.out)
        else:
            yield from judges.judge(part, subject, options.engines)


def _measure(options: argparse.Namespace, path: Path) -> None:
    polygraphy = options.polygraphy and shutil.which(options.polygraphy)
    if options.polygraphy and not polygraphy:
        sys.exit("install polygraphy and numpy in an environment, and name its command with --polygraphy")
    options.out.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    with contextlib.closing(ServicePool(SETTINGS, QUIET)) as pool, started_peers(polygraphy) as peers:
        for part in options.part:
            for result in _measured(part, Judges(pool, peers), options):
                results.append(path, [result])
                judges = ", ".join(judge for judge, found in result.mismatches.items() if found)
                outcome = f"mismatch for {judges}" if judges else "identical" if result.is_identical else "agree"
                seconds = time.monotonic() - began
                print(
                    f"{seconds:4.0f} s  {result.title}: {result.failure[:100] or outcome} ({result.excess:.2g})",
                    file=sys.stderr,
                )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--part", nargs="+", choices=_PARTS, default=_PARTS)
    add("--models", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    add("--kinds", nargs="+", choices=KINDS, default=[*KINDS], metavar="KIND", help=f"any of {', '.join(KINDS)}")
    add("--per-kind", type=int, default=1, help="bugs of each kind in each model")
    add("--graphs", type=int, default=300)
    add("--seed", type=int, default=0, help="for the weights, the bugs and the graphs; limits are chosen with 1")
    add("--together", type=int, default=25, help="random graphs that an engine runs as one model; 1 runs each alone")
    add(
        "--engines",
        nargs="+",
        default=["pytorch", "tvm", "tvm-lockstep", "megengine", "openvino", "openvino:precision=bf16"],
        help="compared with onnxruntime",
    )
    add("--polygraphy", help="the command; with it, Polygraphy and release 127eb89 judge too")
    add("--out", type=Path, default=Path("lockstep-results/cross-check"), help="for the models and results.jsonl")
    add("--table", action="store_true", help="run nothing, and print the results that are in --out")
    options = parser.parse_args()
    if options.together < 1:
        parser.error("--together must be at least 1")
    path = options.out / "results.jsonl"
    if not options.table:
        _measure(options, path)
    if not (found := results.read(path)):
        sys.exit(f"{path} holds no results")
    return int(not print_results(found))


if __name__ == "__main__":
    sys.exit(main())
