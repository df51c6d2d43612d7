"""What `lockstep fuzz` finds, and how quickly: `.venv/bin/python benchmarks/fuzzing.py`, on an idle machine.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from targets import Figure, parse_with_figures, print_figures

from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep._schema.fuzzing import Fuzzing
from lockstep._workflows.fuzz.stored import read_fuzzing

_OLD_TVM = "tvm@0.25.0.post1:stock"
# These faults of that release were known before there was a fuzzer. Each has its operator, its symptom and a condition.
_KNOWN_FAULTS = {
    "LpPool of negative values": ("LpPool", "values", "p"),
    "Min of constants": ("Min", "", "constant operands"),
    "Squeeze with the attribute axes": ("Squeeze", "shape", "axes"),
    "the type of TopK's indices": ("TopK", "type", ""),
    "Pad in the mode wrap": ("Pad", "", "mode=wrap"),
    "Resize by a fraction": ("Resize", "values", "scales"),
    "AveragePool with dilations and SAME": ("AveragePool", "shape", "dilations"),
}
_OWN_PATHS = {
    "pytorch": ["-b", "pytorch"],
    "megengine": ["-b", "megengine"],
    "rewrites": ["-b", "rewritten=onnxruntime:optimize=false", "--rewrites"],
    "tvm-lockstep": ["-b", "tvm-lockstep"],
}


def _fuzz(folder: Path, seconds: int, *flags: str) -> Fuzzing:
    """Goes on with the search in the folder, if there is one."""
    command = [sys.executable, "-m", "lockstep", "fuzz", "-b", "onnxruntime", *flags, "--launcher=local", "--resume"]
    subprocess.run([*command, f"--max-time={seconds}", f"--out={folder}"], stdout=sys.stderr, check=False)
    return read_fuzzing(folder / "fuzz.json")


def _reproducers(found: Fuzzing, folder: Path) -> Iterator[Figure]:
    """Runs each script in its engine's environment, where Lockstep is not installed."""
    launcher, silent = LocalLauncher(Progress()), []
    findings = [one for one in found.findings if one.owner == "engine" and one.cause.kind != "hang"]
    for finding in findings:
        script = [
            launcher.build(parse_backend(finding.cause.backends[0])),
            folder / "findings" / finding.id / "repro.py",
        ]
        if subprocess.run(script, capture_output=True, check=False).returncode in (0, 2):
            silent.append(finding.id)
    yield f"{len(findings) - len(silent)} of {len(findings)} scripts show their fault {silent or ''}", not silent
    nodes = statistics.median(one.nodes for one in found.findings)
    yield f"the median reproducer has {nodes:g} nodes", nodes <= 3


def _speed(root: Path) -> Iterator[Figure]:
    found = _fuzz(root / "speed", 180, "-b", "openvino")
    rate, compared = 60 * found.graphs / found.seconds, sum(bool(one.compared) for one in found.operators.values())
    yield f"{rate:.0f} graphs a minute, with {len(found.findings)} findings reduced", rate >= 300
    generated = sum(bool(one.generated) for one in found.operators.values())
    yield f"{generated} operators were generated, and {compared} ran on both", generated >= 120
    yield from _reproducers(found, root / "speed")


def _known_faults(root: Path) -> Iterator[Figure]:
    found = _fuzz(root / "known", 1800, "-b", _OLD_TVM)
    causes = [cause for cause in found.causes if _OLD_TVM in cause.backends]
    missed = [
        title
        for title, (operator, symptom, condition) in _KNOWN_FAULTS.items()
        if not any(
            operator in one.operators and symptom in ("", one.symptom) and condition in ("", *one.conditions)
            for one in causes
        )
    ]
    count = len(_KNOWN_FAULTS) - len(missed)
    yield f"{count} of {len(_KNOWN_FAULTS)} in {found.graphs} graphs {missed or ''}", count >= len(missed)


def _own_paths(root: Path) -> Iterator[Figure]:
    for name, flags in _OWN_PATHS.items():
        found = _fuzz(root / name, 3600, *flags)
        own = [one.id for one in found.findings if one.owner == "lockstep" and one.cause.kind != "refusal"]
        yield f"{name}: {len(own)} faults of Lockstep's in {found.graphs} graphs {own or ''}", not own


_FIGURES: dict[str, Callable[[Path], Iterator[Figure]]] = {
    "speed": _speed,
    "known-faults": _known_faults,
    "own-paths": _own_paths,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("lockstep-results/fuzzing"), help="keeps the searches")
    options = parse_with_figures(parser, _FIGURES)
    sys.exit(print_figures(options.figures, lambda name: _FIGURES[name](options.out)))
