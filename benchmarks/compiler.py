"""Lockstep's compiler against the better of ONNX Runtime and OpenVINO: `.venv/bin/python benchmarks/compiler.py`.

Run it on a machine that is idle. docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from decoding_step import save_step
from int8 import save_crops
from targets import Figure, parse_with_figures, print_figures

import lockstep
from engines import FAMILIES, MODELS
from lockstep._schema.report import Case, Result
from lockstep._stats.ratios import Pairing
from lockstep_common.host import cpu_features

_MODELS = MODELS | {name: f"{FAMILIES}:{name}" for name in ("densenet", "inception", "vit", "quartznet")}
_PEERS, _TEXT_MODELS = ("onnxruntime", "openvino"), ("distilbert", "minilm")
_MAX_TIME_S = 8


def _ours(*options: str) -> str:
    # This option changes nothing without a device, but gives the build a cache entry of its own.
    return f"ours=tvm-lockstep:{','.join([f'device-timeout={time.time_ns()}', *options])}"


def _run(model: Any, backends: Sequence[str], **options: Any) -> Case:
    [case] = lockstep.run(model, backends, launcher="local", max_time=_MAX_TIME_S, **options).cases
    return case


def _ratio(ours: Result, other: Result) -> float:
    if ours.mix:
        return ours.latency_ms.mean / other.latency_ms.mean
    return Pairing(ours.rounds, other.rounds, is_one_engine=False).median().ratio


def _against_peers(title: str, case: Case, target: float) -> tuple[float, Figure]:
    """The compiler is the case's last backend."""
    *peers, ours = case.results
    ratios = {peer.label: _ratio(ours, peer) for peer in peers if peer.latency_ms}
    each, worst = ", ".join(f"{ratio:.2f} of {label}" for label, ratio in ratios.items()), max(ratios.values())
    text = f"{title}: {case.verdict}, {each}, compiled in {ours.compile_s:.1f} s"
    return worst, (text, worst <= target and not ours.fallbacks and ours.compile_s <= 15)


def _float32() -> Iterator[Figure]:
    ratios = []
    for name, model in _MODELS.items():
        case = _run(model, [*_PEERS, _ours()], batch_size=1)
        ratio, (text, is_met) = _against_peers(name, case, 0.95)
        ratios.append(ratio)
        yield text, is_met and case.verdict == "agree"
        if name in ("resnet-50", "minilm"):
            theirs, _, ours = (result.peak_rss_mb for result in case.results)
            yield f"{name}: the peak is {ours:.0f} MB, {ours / theirs:.2f} of ONNX Runtime's", ours <= 1.3 * theirs
    yield f"the geometric mean is {(mean := statistics.geometric_mean(ratios)):.2f}", mean <= 0.68


def _operators() -> Iterator[Figure]:
    for case in lockstep.suite("ops", backends=["onnxruntime", _ours()], launcher="local").cases:
        yield _against_peers(case.name, case, 1.3)[1]


def _mix() -> Iterator[Figure]:
    """Also times the one library at a single length, beside a library for just that length."""
    random = np.random.default_rng(0)
    lengths = [8, 256, *random.lognormal(3.4, 0.8, 30).clip(8, 256).astype(int)]
    for name in _TEXT_MODELS:
        with tempfile.TemporaryDirectory() as path:
            # The tokenizer adds two tokens.
            (texts := Path(path, "texts.txt")).write_text("\n".join("boat " * (length - 2) for length in lengths))
            case = _run(_MODELS[name], [*_PEERS, _ours()], inputs=texts, batch_size=1, export=Path(path, "export"))
            text, is_met = _against_peers(name, case, 0.85)[1]
            yield text, is_met and case.verdict == "agree" and not case.results[-1].mix.buckets
            for length in (16, 128):
                backends = [_ours(), f"symbolic=tvm-lockstep:model={Path(path, 'export', 'ours')}"]
                fixed, symbolic = _run(_MODELS[name], backends, dims={"sequence_length": length}, quick=True).results
                ratio = _ratio(symbolic, fixed)
                yield (
                    f"{name} at {length} tokens: the symbolic library takes {ratio:.2f} of a fixed one's time",
                    ratio <= 1.1,
                )


def _int8() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as path:
        flags = [
            "--quantize",
            "--quick",
            "--iterations=1",
            "--launcher=local",
            "--backend=onnxruntime",
            f"--out={path}",
        ]
        flags.append(f"--calibration-data={save_crops(Path(path, 'crops'), 8, 0)}")
        subprocess.run(
            [sys.executable, "-m", "lockstep", "compress", _MODELS["resnet-50"], *flags], stdout=sys.stderr, check=False
        )
        models = {
            "resnet-50": Path(path, "export", "model.onnx"),
            "minilm": f"{_MODELS['minilm']}/onnx/model_quantized.onnx",
        }
        for name, model in models.items():
            yield _against_peers(name, _run(model, [*_PEERS, _ours()], batch_size=1), 1)[1]


def _bfloat16() -> Iterator[Figure]:
    if "avx512_bf16" not in cpu_features():
        yield "this CPU has no AVX-512 BF16, so it cannot be measured", False
        return
    for name in ("resnet-50", *_TEXT_MODELS):
        backends = ["openvino:precision=bf16", "pytorch:precision=bf16", _ours("precision=bf16")]
        yield _against_peers(name, _run(_MODELS[name], backends, batch_size=1), 1)[1]


def _four_bits() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as path:
        model, inputs = save_step(Path(path))
        yield _against_peers("a step of SmolLM2", _run(model, [*_PEERS, _ours()], inputs=inputs), 1)[1]


_FIGURES: dict[str, Callable[[], Iterator[Figure]]] = {
    "float32": _float32,
    "operators": _operators,
    "mix": _mix,
    "int8": _int8,
    "bfloat16": _bfloat16,
    "4-bit": _four_bits,
}

if __name__ == "__main__":
    names = parse_with_figures(argparse.ArgumentParser(description=__doc__), _FIGURES).figures
    sys.exit(print_figures(names, lambda name: _FIGURES[name]()))
