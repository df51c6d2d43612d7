"""What tuning costs and gains: `.venv/bin/python benchmarks/tuning.py`, on a machine that is idle.

docs/reference/figures.md holds the results. It exits 1 if a trial of ops:matmul takes more than 1.5 s.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep._schema.files import read_report

_TRIALS = {"ops:matmul": 32, "hf:microsoft/resnet-50": 120, "hf:Xenova/all-MiniLM-L6-v2": 60}
# What each new process of MetaSchedule's default builder does before its first kernel.
_BUILDER_START = """
import time
began = time.perf_counter()
import tvm.s_tir.meta_schedule
middle = time.perf_counter()
import tvm.s_tir.tensor_intrin
print(f"MetaSchedule's builder: {middle - began:.1f} s for TVM, {time.perf_counter() - middle:.1f} s for tensor_intrin")
"""


def _tune(model: str, trials: int) -> float:
    """Prints what tuning gains, and returns the seconds of a trial with its share of all compiling."""
    with tempfile.TemporaryDirectory() as folder:
        # The last option changes nothing without a device, but gives the build a cache entry of its own.
        tuned = f"tvm:trials={trials},records={folder}/records.jsonl,device-timeout={time.time_ns()}"
        flags = ["-b", "tvm", "-b", tuned, "--launcher", "local", "--out", folder]
        subprocess.run([sys.executable, "-m", "lockstep", "run", model, *flags], stdout=sys.stderr, check=True)
        result = read_report(Path(folder)).cases[0].results[1]
    trial_s = result.compile_s / trials
    print(f"{model}: {trial_s:.2f} s a trial; tuned ÷ untuned: {result.vs_reference}; {result.notes}", flush=True)
    return trial_s


def main() -> int:
    python = LocalLauncher(Progress()).build(parse_backend("tvm"))
    subprocess.run([python, "-c", _BUILDER_START], check=True)
    trial_s, *_ = (_tune(*one) for one in _TRIALS.items())
    return int(trial_s > 1.5)


if __name__ == "__main__":
    sys.exit(main())
