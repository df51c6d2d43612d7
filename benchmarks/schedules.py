"""Untuned TVM against ONNX Runtime and OpenVINO: `.venv/bin/python benchmarks/schedules.py [MODEL...]`, when idle.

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
_MOST_COMPILE_S, _WORST_MODEL, _WORST_OPERATOR = 30, 1.1, 1.3
_MEANS = {"onnxruntime": 0.95, "openvino": 1.05}


def _cases(folder: Path, *arguments: str) -> list[Case]:
    """Runs a command, unless its report is there already."""
    if not (folder / "report.json").exists():
        # This option changes nothing without a device, but gives the build a cache entry of its own.
        backends = [f"--backend={name}" for name in (*_MEANS, f"tvm=tvm:device-timeout={time.time_ns()}")]
        command = [sys.executable, "-m", "lockstep", *arguments, *backends, "--launcher", "local", "--out", str(folder)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    return read_report(folder).cases


def _ratios(title: str, case: Case) -> dict[str, float]:
    *others, tvm = case.results
    if case.verdict != "agree" or not tvm.latency_ms:
        sys.exit(f"{title}: the verdict is {case.verdict}")
    found = {other.label: Pairing(tvm.rounds, other.rounds, is_one_engine=False).median() for other in others}
    parts = (f"÷ {name} {one.ratio:.2f} ({one.low or 0:.2f} to {one.high or 0:.2f})" for name, one in found.items())
    print(f"{title}: {tvm.latency_ms.median:.3g} ms, {', '.join(parts)}, compiled in {tvm.compile_s:.0f} s", flush=True)
    return {"compile": tvm.compile_s or 0, **{name: one.ratio for name, one in found.items()}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "ops"], help=f"any of {', '.join(MODELS)}, ops")
    parser.add_argument("--batch-size", nargs="+", default=["1", "8"])
    parser.add_argument("--out", type=Path, default=Path("lockstep-results/schedules"), help="its reports are reused")
    options, figures = parser.parse_args(), list[tuple[str, float, float]]()
    if names := [name for name in options.models if name != "ops"]:
        for batch in options.batch_size:
            folders = {name: options.out / f"{name}-{batch}" for name in names}
            runs = ((name, _cases(folders[name], "run", MODELS[name], "--batch-size", batch)[0]) for name in names)
            found = [_ratios(f"{name} at batch {batch}", case) for name, case in runs]
            for engine, target in _MEANS.items():
                mean = statistics.geometric_mean(one[engine] for one in found)
                figures.append((f"batch {batch}, geometric mean ÷ {engine}", mean, target))
            figures.append((f"batch {batch}, worst ÷ onnxruntime", max(x["onnxruntime"] for x in found), _WORST_MODEL))
            figures.append((f"batch {batch}, longest compile", max(x["compile"] for x in found), _MOST_COMPILE_S))
    if "ops" in options.models:
        worst = max(_ratios(case.name, case)["onnxruntime"] for case in _cases(options.out / "ops", "suite", "ops"))
        figures.append(("worst operator ÷ onnxruntime", worst, _WORST_OPERATOR))
    for title, value, target in figures:
        print(f"{title}: {value:.2f}{'' if value <= target else '  MISSED'}")
    return int(any(value > target for _, value, target in figures))


if __name__ == "__main__":
    sys.exit(main())
