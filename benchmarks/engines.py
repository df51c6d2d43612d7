"""The engines against ONNX Runtime, untuned: `.venv/bin/python benchmarks/engines.py [MODEL...]`, when idle.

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

_FAMILIES = Path(__file__).parents[1] / "tests" / "models" / "families.py"
_FACTORIES = (
    *("yolo", "efficientnet", "unet", "convnext", "resnet18_float16"),
    *("mobilenet", "shufflenet", "regnet", "swin"),
)
MODELS = {
    "minilm": "hf:Xenova/all-MiniLM-L6-v2",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet-50": "hf:microsoft/resnet-50",
    **{name: f"{_FAMILIES}:{name}" for name in _FACTORIES},
}
_OURS = "tvm-lockstep"
# These limit the geometric mean of one backend's time ÷ another's.
_MEANS = {
    ("tvm", "onnxruntime"): 5,
    ("pytorch", "onnxruntime"): 1.6,
    (_OURS, "onnxruntime"): 0.95,
    (_OURS, "openvino"): 1.05,
}
# These are for Lockstep's own compiler.
_MOST_COMPILE_S = 30
_WORST_MODEL = 1.1
_WORST_OPERATOR = 1.3


def _cases(folder: Path, *arguments: str) -> list[Case]:
    """Runs a command, unless its report is there already."""
    if not (folder / "report.json").exists():
        # This option changes nothing without a device, but gives the build a cache entry of its own.
        compilers = [f"{name}={name}:device-timeout={time.time_ns()}" for name in ("tvm", _OURS)]
        backends = [f"--backend={name}" for name in ("onnxruntime", "openvino", "pytorch", *compilers)]
        command = [sys.executable, "-m", "lockstep", *arguments, *backends, "--launcher", "local", "--out", str(folder)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    return read_report(folder).cases


def _ratios(title: str, case: Case) -> dict[object, float]:
    results = {result.label: result for result in case.results}
    if not all(result.latency_ms for result in case.results):
        sys.exit(f"{title}: the verdict is {case.verdict}")
    found = {
        (a, b): Pairing(results[a].rounds, results[b].rounds, is_one_engine=False).median().ratio for a, b in _MEANS
    }
    ratios = ", ".join(f"{a} ÷ {b} {ratio:.2f}" for (a, b), ratio in found.items())
    compiles = " and ".join(f"{results[name].compile_s:.0f} s" for name in ("tvm", _OURS))
    used = results["pytorch"].options["optimisations"]
    print(f"{title}: {case.verdict}; {ratios}; compiled in {compiles}; pytorch used {used}", flush=True)
    return {"compile": results[_OURS].compile_s or 0, "differs": not results[_OURS].agrees, **found}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "ops"], help=f"any of {', '.join(MODELS)}, ops")
    parser.add_argument("--batch-size", nargs="+", default=["1", "8"])
    parser.add_argument("--out", type=Path, default=Path("lockstep-results/engines"), help="its reports are reused")
    parser.add_argument("--max-time", default="30")
    options = parser.parse_args()
    figures: list[tuple[str, float, float]] = []
    if names := [name for name in options.models if name != "ops"]:
        for batch in options.batch_size:
            folders = {name: options.out / f"{name}-{batch}" for name in names}
            flags = ["--batch-size", batch, "--max-time", options.max_time]
            runs = ((name, _cases(folders[name], "run", MODELS[name], *flags)[0]) for name in names)
            found = [_ratios(f"{name} at batch {batch}", case) for name, case in runs]
            for pair, target in _MEANS.items():
                mean = statistics.geometric_mean(one[pair] for one in found)
                figures.append((f"batch {batch}, geometric mean of {' ÷ '.join(pair)}", mean, target))
            worst = max(one[_OURS, "onnxruntime"] for one in found)
            figures.append((f"batch {batch}, worst of {_OURS} ÷ onnxruntime", worst, _WORST_MODEL))
            figures.append((f"batch {batch}, models on which {_OURS} differs", sum(x["differs"] for x in found), 0))
            figures.append((f"batch {batch}, longest compile", max(x["compile"] for x in found), _MOST_COMPILE_S))
    if "ops" in options.models:
        cases = _cases(options.out / "ops", "suite", "ops")
        worst = max(_ratios(case.name, case)[_OURS, "onnxruntime"] for case in cases)
        figures.append(("worst operator ÷ onnxruntime", worst, _WORST_OPERATOR))
    for title, value, target in figures:
        print(f"{title}: {value:.2f}{'' if value <= target else '  MISSED'}")
    return int(any(value > target for _, value, target in figures))


if __name__ == "__main__":
    sys.exit(main())
