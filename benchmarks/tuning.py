"""What a tuning trial costs: `.venv/bin/python benchmarks/tuning.py`, on a machine that is idle.

docs/reference/figures.md holds the results. It exits 1 if a trial takes more than 1.5 s.
"""

import json
import subprocess
import sys
import tempfile
import time

from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher

_TRIALS = 32
# What each new process of MetaSchedule's default builder does before its first kernel.
_BUILDER_START = """
import time
began = time.perf_counter()
import tvm.s_tir.meta_schedule
middle = time.perf_counter()
import tvm.s_tir.tensor_intrin
print(f"MetaSchedule's builder: {middle - began:.1f} s for TVM, {time.perf_counter() - middle:.1f} s for tensor_intrin")
"""


def main() -> int:
    python = LocalLauncher(Progress()).build(parse_backend("tvm"))
    subprocess.run([python, "-c", _BUILDER_START], check=True)
    with tempfile.TemporaryDirectory() as folder:
        # The last option changes nothing without a device, but gives the build a cache entry of its own.
        tuned = f"tvm:trials={_TRIALS},records={folder}/records.jsonl,device-timeout={time.time_ns()}"
        flags = ["-b", "tvm", "-b", tuned, "--max-time", "6", "--launcher", "local", "--out", folder, "--json"]
        command = [sys.executable, "-m", "lockstep", "run", "ops:matmul", *flags]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["cases"][0]["results"][
            1
        ]
    trial_s = result["compile_s"] / _TRIALS
    print(f"{trial_s:.2f} s a trial, with all compiling; tuned ÷ untuned: {result['vs_reference']}; {result['notes']}")
    return int(trial_s > 1.5)


if __name__ == "__main__":
    sys.exit(main())
