"""int8 against float32, on ONNX Runtime and TVM: `.venv/bin/python benchmarks/int8.py [MODEL...]`, on an idle machine.

docs/reference/figures.md holds the results.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from lockstep._schema.files import read_report

_MODELS = {"resnet-50": "hf:microsoft/resnet-50", "vit-b-16": "hf:google/vit-base-patch16-224"}
_LEAST_SPEED_UP = {"onnxruntime": 1.5, "tvm-lockstep": 1.0}
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def save_crops(folder: Path, count: int, seed: int) -> Path:
    folder.mkdir()
    random = np.random.default_rng(seed)
    for index in range(count):
        pixels = getattr(data, _PHOTOGRAPHS[index % len(_PHOTOGRAPHS)])()
        side = int(min(pixels.shape[:2]) * random.uniform(0.7, 1))
        top, left = (random.integers(0, size - side + 1) for size in pixels.shape[:2])
        Image.fromarray(pixels[top : top + side, left : left + side]).save(folder / f"{index}.png")
    return folder


def main(wanted: list[str]) -> int:
    missed = False
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        flags = ["--quantize", "--launcher=local", f"--out={folder}", *(f"--backend={one}" for one in _LEAST_SPEED_UP)]
        flags += [f"--calibration-data={save_crops(folder / 'calibration', 16, 0)}"]
        flags += [f"--test-data={save_crops(folder / 'test', 48, 1)}"]
        for name in wanted or _MODELS:
            command = [sys.executable, "-m", "lockstep", "compress", _MODELS[name], *flags]
            missed |= subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0
            report = read_report(folder)
            for stage, case in zip(report.compression.stages[2:], report.cases, strict=True):
                (wide, narrow), speed = case.results, stage.speed_up
                is_met = speed.ratio >= _LEAST_SPEED_UP[stage.backend] and narrow.agrees and not narrow.simulates_int8
                missed |= not is_met
                print(
                    f"{name} on {stage.backend}: {wide.latency_ms.median:.1f} ÷ {narrow.latency_ms.median:.1f} ms, "
                    f"{speed.ratio:.2f} ({speed.low:.2f} to {speed.high:.2f}), rel_rms {stage.rel_rms:.3f}, top-1 "
                    f"agreement {stage.accuracy.agreement:.1%}{'' if is_met else '  MISSED'}",
                    flush=True,
                )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
