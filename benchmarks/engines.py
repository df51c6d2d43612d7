"""`tvm` and `pytorch` against ONNX Runtime, untuned: `.venv/bin/python benchmarks/engines.py [MODEL...]`, when idle.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from lockstep._schema.files import read_report
from lockstep._schema.report import Case
from lockstep._stats.ratios import Pairing

FAMILIES = Path(__file__).parents[1] / "tests" / "models" / "families.py"
_FACTORIES = (
    *("yolo", "efficientnet", "unet", "convnext", "resnet18_float16"),
    *("mobilenet", "shufflenet", "regnet", "swin"),
)
MODELS = {
    "minilm": "hf:Xenova/all-MiniLM-L6-v2",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet-50": "hf:microsoft/resnet-50",
    **{name: f"{FAMILIES}:{name}" for name in _FACTORIES},
}
# These limit the geometric mean of a backend's time ÷ ONNX Runtime's.
_MEANS = {"tvm": 5, "pytorch": 1.6}


def _cases(folder: Path, *arguments: str) -> list[Case]:
    """Runs a command, unless its report is there already."""
    if not (folder / "report.json").exists():
        # This option changes nothing without a device, but gives the build a cache entry of its own.
        backends = [
            f"--backend={name}" for name in ("onnxruntime", "pytorch", f"tvm=tvm:device-timeout={time.time_ns()}")
        ]
        command = [sys.executable, "-m", "lockstep", *arguments, *backends, "--launcher", "local", "--out", str(folder)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    return read_report(folder).cases


def _ratios(title: str, case: Case) -> dict[str, float]:
    results = {result.label: result for result in case.results}
    if not all(result.latency_ms for result in case.results):
        sys.exit(f"{title}: the verdict is {case.verdict}")
    reference = results["onnxruntime"].rounds
    found = {name: Pairing(results[name].rounds, reference, is_one_engine=False).median().ratio for name in _MEANS}
    ratios, used = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items()), results["pytorch"].options
    compiled = f"tvm compiled in {results['tvm'].compile_s:.0f} s"
    print(f"{title}: {case.verdict}; {ratios}; {compiled}; pytorch used {used['optimisations']}", flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--batch-size", nargs="+", default=["1", "8"])
    parser.add_argument("--out", type=Path, default=Path("lockstep-results/engines"), help="its reports are reused")
    parser.add_argument("--max-time", default="30")
    options = parser.parse_args()
    figures: list[tuple[str, float, float]] = []
    for batch in options.batch_size:
        flags = ["--batch-size", batch, "--max-time", options.max_time]
        runs = (
            (name, _cases(options.out / f"{name}-{batch}", "run", MODELS[name], *flags)[0]) for name in options.models
        )
        found = [_ratios(f"{name} at batch {batch}", case) for name, case in runs]
        for name, target in _MEANS.items():
            mean = statistics.geometric_mean(one[name] for one in found)
            figures.append((f"batch {batch}, geometric mean of {name} ÷ onnxruntime", mean, target))
    for title, value, target in figures:
        print(f"{title}: {value:.2f}{'' if value <= target else '  MISSED'}")
    return int(any(value > target for _, value, target in figures))


if __name__ == "__main__":
    sys.exit(main())
