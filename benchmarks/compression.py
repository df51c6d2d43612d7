"""Compression on Fashion-MNIST: `.venv/bin/python benchmarks/compression.py [FIGURE...]`, on an idle machine.

It needs Debian's dataset-fashion-mnist. With --quick it draws shapes of its own, and judges nothing that is timed.
docs/reference/figures.md holds the results.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from targets import Figure, parse_with_figures, print_figures

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep._schema.compression import Stage
from lockstep._schema.files import read_report
from lockstep_proto._blobs import file_sha256

_MODELS = Path(__file__).with_name("fashion_models.py")
_DATA = Path("/usr/share/datasets/fashion-mnist")
_LEAST_TOP1 = {"resnet": 0.90, "vit": 0.84}
Figures = Iterator[Figure]


def fashion(part: str) -> dict[str, np.ndarray]:
    pixels, labels = (
        np.frombuffer(gzip.decompress((_DATA / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return {"image": pixels.reshape(-1, 1, 28, 28) / np.float32(255), "labels": labels.astype(np.int64)}


def stripes(count: int, seed: int) -> dict[str, np.ndarray]:
    """In noise. The class is their angle."""
    random = np.random.default_rng(seed)
    labels, (y, x) = random.integers(0, 10, count), np.mgrid[:28, :28]
    angles = labels.reshape(-1, 1, 1, 1) * np.pi / 10
    waves = np.sin(0.8 * (x * np.cos(angles) + y * np.sin(angles)) + random.uniform(0, 1, angles.shape))
    return {"image": (0.5 + waves / 4 + random.normal(0, 0.1, waves.shape)).astype(np.float32), "labels": labels}


class Bench:
    def __init__(self, folder: Path, *, is_quick: bool) -> None:
        self._folder, self._is_quick = folder, is_quick
        self._train, self._test = folder / "train.npz", folder / "test.npz"
        np.savez(self._train, **(stripes(2048, 0) if is_quick else fashion("train")))
        np.savez(self._test, **(stripes(400, 1) if is_quick else fashion("t10k")))

    def _weights(self, model: str) -> Path:
        epochs = 8 if self._is_quick else 3

        def train(folder: Path) -> None:
            python = LocalLauncher(Progress()).build(parse_backend("pytorch"))
            subprocess.run([python, _MODELS, model, self._train, str(epochs), folder / "weights.pt"], check=True)

        key = fingerprint(file_sha256(_MODELS), self._is_quick and file_sha256(Path(__file__)), epochs)
        return build_once(cache_root() / "models" / f"trained-{model}-{key}", train) / "weights.pt"

    def compress(self, model: str, *flags: str) -> list[Stage]:
        command = [
            sys.executable,
            "-m",
            "lockstep",
            "compress",
            f"{_MODELS}:{model}",
            "--weights",
            self._weights(model),
        ]
        command += ["--train-data", self._train, "--test-data", self._test, "--launcher", "local"]
        command += ["--iterations", "6", "--batch-size", "8"] if self._is_quick else []
        subprocess.run([*command, "--out", self._folder / "out", *flags], check=True, stdout=sys.stderr)
        record = read_report(self._folder / "out").compression
        assert record
        return record.stages

    def int8(self, model: str) -> Figures:
        baseline, _, *compiled = self.compress(model, "--quantize", "-b", "onnxruntime", "-b", "tvm-lockstep")
        yield f"{model}: top-1 {baseline.accuracy.top1:.2%}", baseline.accuracy.top1 >= _LEAST_TOP1[model]
        for stage in compiled:
            lost = 100 * (baseline.accuracy.top1 - stage.accuracy.top1)
            yield f"{model}, int8 on {stage.backend}: {lost:.2f} points lost", lost <= 0.5 + 1e-9

    def resnet(self) -> Figures:
        return self.int8("resnet")

    def vit(self) -> Figures:
        return self.int8("vit")

    def pruned(self) -> Figures:
        baseline, *_, last = self.compress("resnet", "--prune", "--distill")
        lost, share = 100 * (baseline.accuracy.top1 - last.accuracy.top1), last.macs / baseline.macs
        yield (
            f"resnet, pruned to {share:.1%} of its MACs and distilled: {lost:.2f} points lost",
            lost <= 1 and share <= 0.5,
        )
        if not self._is_quick:
            speed = last.speed_up
            yield f"its speed-up: {speed.ratio:.2f} ({speed.low:.2f} to {speed.high:.2f})", speed.ratio >= 1.4

    def gym(self) -> Figures:
        uniform = self.compress("resnet", "--prune", "--iterations", "2")[1]
        searched = self.compress("resnet", "--prune", "--iterations", "2", "--gym", "--budget", f"macs={uniform.macs}")[
            1
        ]
        texts = (
            f"rel_rms {x.rel_rms:.3f} and top-1 {x.accuracy.top1:.2%} at {x.macs:,} MACs" for x in (searched, uniform)
        )
        yield (
            "gym: {}; uniform: {}".format(*texts),
            searched.rel_rms < uniform.rel_rms and searched.macs <= uniform.macs,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    arguments = parse_with_figures(parser, ["resnet", "vit", "pruned", "gym"])
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), is_quick=arguments.quick)
        return print_figures(arguments.figures, lambda name: getattr(bench, name)())


if __name__ == "__main__":
    sys.exit(main())
