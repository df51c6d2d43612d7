"""Decoding, against a bare loop and between engines: `.venv/bin/python benchmarks/generation.py [MODEL...]`, when idle.

The bare loop calls ONNX Runtime on the same two graphs, with nothing but an argmax and the write into the cache. It
takes turns with Lockstep's worker. docs/reference/figures.md holds the results. It exits 1 if a figure misses its
target.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_MODELS = ("hf:distilbert/distilgpt2", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")
_ROUNDS, _NEW_TOKENS, _MOST_OVERHEAD, _MOST_FOR_TVM = 40, 32, 1.03, 1.1


def _bare_loop(folder: Path) -> None:
    """Generates once for each line that it reads, and prints the median time of a step."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(folder / "step.onnx", options)
    feeds = {
        one.name: np.ones(one.shape, np.int64 if "ids" in one.name else np.float32) for one in session.get_inputs()
    }
    cache = np.zeros((len(feeds) - 3, *feeds["cache_0"].shape), np.float32)
    feeds |= {f"cache_{index}": part for index, part in enumerate(cache)}
    for _ in sys.stdin:
        moments = [time.perf_counter()]
        for place in range(_NEW_TOKENS - 1):
            logits, new = session.run(None, feeds)
            cache[:, :, :, place : place + 1], feeds["input_ids"][:, 0] = new, logits.argmax(-1)
            feeds["position_ids"][:] = place
            moments.append(time.perf_counter())
        print(1000 * np.median(np.diff(moments)), flush=True)


def _overhead(model: str) -> float:
    from lockstep._base.progress import Progress
    from lockstep._config.specs import CaseSpec, RunSettings
    from lockstep._engines.backends import parse_backend
    from lockstep._runner.scenarios import scenario_of
    from lockstep._runtime.launchers.local import LocalLauncher
    from lockstep._runtime.pool import ServicePool
    from lockstep._runtime.session import Session

    spec, backend = CaseSpec.of(model, scenario="generate", new_tokens=_NEW_TOKENS), parse_backend("onnxruntime")
    with (
        contextlib.closing(ServicePool(RunSettings(launcher="local"), Progress())) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        scenario = scenario_of(spec)
        workload = scenario.load(spec, scenario.fetch(spec, pool), pool)
        for file in workload.model.onnx.files:
            Path(folder, file.name).write_bytes(file.path.read_bytes())
        command, ratios = [LocalLauncher(pool.progress).build(backend), __file__, "--bare", folder], []
        # Two processes differ by a few percent for as long as they live.
        for _ in range(4):
            with (
                Session(pool.client_for(backend), backend, workload.model.onnx, workload.input_sets[0]) as session,
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare,
            ):
                assert bare.stdin
                assert bare.stdout
                for _ in range(_ROUNDS // 4):
                    print(file=bare.stdin, flush=True)
                    bare_ms = float(bare.stdout.readline())
                    ratios.append(statistics.median(session.measure().samples_ms) / bare_ms)
    return statistics.median(ratios)


def main() -> int:
    missed = False
    for model in sys.argv[1:] or _MODELS:
        overhead = _overhead(model)
        print(f"{model}: a step takes {overhead:.3f} times as long as in the bare loop", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            backends = [f"--backend={name}" for name in ("onnxruntime", "tvm-lockstep", "openvino", "pytorch")]
            flags = ["--launcher=local", "--iterations=16", "--json", f"--out={folder}"]
            command = [sys.executable, "-m", "lockstep", "generate", model, *backends, *flags]
            results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["cases"][0][
                "results"
            ]
        for result in results:
            found, speed = result["generation"], result["vs_reference"] or dict.fromkeys(("ratio", "low", "high"), 1)
            rates = f"{found['tokens_per_s']:.1f} tokens/s, {found['bandwidth_share']:.0%} of the bandwidth"
            ratio = f"{speed['ratio']:.2f} ({speed['low']:.2f} to {speed['high']:.2f})"
            print(f"  {result['label']}: first token {found['first_token_ms']:.0f} ms, {rates}, {ratio}", flush=True)
        missed |= overhead > _MOST_OVERHEAD or results[1]["vs_reference"]["ratio"] > _MOST_FOR_TVM
    return int(missed)


if __name__ == "__main__":
    sys.exit(_bare_loop(Path(sys.argv[2])) if sys.argv[1:2] == ["--bare"] else main())
