"""What tuning costs and gains: `.venv/bin/python benchmarks/tuning.py [ENGINE...]`, on a machine that is idle.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from targets import Figure, parse_with_figures, print_figures

from lockstep._schema.files import read_report
from lockstep._stats.ratios import Pairing

_RESNET = "hf:microsoft/resnet-50"
_MINILM = "hf:Xenova/all-MiniLM-L6-v2"
_TRIALS = {
    "tvm": {_RESNET: 600, _MINILM: 500},
    "tvm-lockstep": {"ops:matmul": 32, _RESNET: 120, _MINILM: 60},
}
_STORES = {"tvm": "database", "tvm-lockstep": "records"}
_MOST_TRIAL_S = 1.5
_MOST_TUNING_S = 20 * 60


def _tuned(engine: str, model: str, trials: int) -> Figure:
    with tempfile.TemporaryDirectory() as folder:
        # The last option changes nothing without a device, but gives the build a cache entry of its own.
        tuned = f"{engine}:trials={trials},{_STORES[engine]}={folder}/store,device-timeout={time.time_ns()}"
        flags = ["-b", "onnxruntime", "-b", engine, "-b", tuned, "--batch-size", "1", "--max-time", "60"]
        command = [sys.executable, "-m", "lockstep", "run", model, *flags, "--launcher", "local", "--out", folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
        reference, untuned, result = read_report(Path(folder)).cases[0].results
    gain = Pairing(result.rounds, untuned.rounds, is_one_engine=True).median()
    text = (
        f"{model}: {trials} trials in {result.compile_s:.0f} s; tuned ÷ untuned {gain.ratio:.2f} "
        f"({gain.low:.2f} to {gain.high:.2f}); ÷ {reference.label} {result.vs_reference.ratio:.2f}"
    )
    return text, gain.high < 1 and result.compile_s <= min(_MOST_TUNING_S, trials * _MOST_TRIAL_S)


def _figures(engine: str) -> Iterator[Figure]:
    return (_tuned(engine, model, trials) for model, trials in _TRIALS[engine].items())


if __name__ == "__main__":
    options = parse_with_figures(argparse.ArgumentParser(description=__doc__), _TRIALS)
    sys.exit(print_figures(options.figures, _figures))
