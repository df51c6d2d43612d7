"""Times requests of skewed lengths, and replays them on the exports: `.venv/bin/python benchmarks/traffic.py`.

Run it on a machine that is idle. The replay uses nothing of Lockstep but the engine's environment. A machine's speed
drifts, so each backend's short runs and its replays take turns. It exits 1 if a figure misses its target.
"""

import argparse
import functools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from targets import Figure, parse_with_figures, print_figures
from tokenizers import Tokenizer

import lockstep
from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher

_MODELS = {
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "wav2vec2": "hf:facebook/wav2vec2-base-960h",
}
_BACKENDS = ("onnxruntime", "openvino", "pytorch", "tvm-lockstep")
_WORDS = "the harbour was quiet and the boats lay still while nobody answered the door of that old house"
_SECONDS, _RATE = (0.5, 0.5, 0.5, 0.5, 1, 1, 1.5, 4), 16000
_TURNS, _PASSES, _REPLAY_S, _MOST_ERROR = 3, 3, 2, 0.1


def _write_texts(path: Path) -> None:
    random = np.random.default_rng(0)
    counts = [5, 192, *random.lognormal(3, 0.8, 46).clip(5, 192).astype(int)]
    path.write_text("\n".join(" ".join(random.choice(_WORDS.split(), count)) for count in counts))


def _write_recordings(folder: Path) -> None:
    folder.mkdir()
    for number, seconds in enumerate(_SECONDS):
        time = np.arange(round(seconds * _RATE)) / _RATE
        vowel = sum(np.sin(2 * np.pi * (110 + 9 * number) * k * time) / k for k in range(1, 20))
        soundfile.write(folder / f"{number}.wav", vowel * np.sin(5 * time) ** 2 / 4, _RATE)


def _requests(data: Path, export: Path) -> Iterator[dict[str, np.ndarray]]:
    """Prepares the data as a user of the export would."""
    if data.is_file():
        tokenizer = Tokenizer.from_file(str(export / "preprocessing/tokenizer.json"))
        for line in data.read_text().splitlines():
            ids = np.array([tokenizer.encode(line).ids])
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return
    for path in data.iterdir():
        sound = soundfile.read(path, dtype="float32")[0][None]
        yield {"input_values": (sound - sound.mean()) / sound.std()}


def _replay_ms(backend: str, folder: Path) -> float:
    python = LocalLauncher(Progress()).build(parse_backend(backend))
    command = [python, "-I", folder / "deploy" / backend / "run.py", folder / "requests", "--time", str(_REPLAY_S)]
    found = re.search(r"mean (\S+) ms", subprocess.run(command, check=True, capture_output=True, text=True).stdout)
    assert found
    return float(found[1])


def _measure(name: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = folder / ("texts.txt" if name == "distilbert" else "recordings")
        (_write_texts if name == "distilbert" else _write_recordings)(data)
        run = functools.partial(lockstep.run, _MODELS[name], inputs=data, quick=True, launcher="local")
        [case] = run(_BACKENDS, export=folder / "deploy").cases
        yield f"{case.summary}, on sizes {min(case.mix.sizes)} to {max(case.mix.sizes)}", case.verdict == "agree"
        (folder / "requests").mkdir()
        for number, inputs in enumerate(_requests(data, folder / "deploy" / _BACKENDS[0])):
            np.savez(folder / f"requests/{number}.npz", **inputs)
        pairs = {backend: [] for backend in _BACKENDS}
        for backend in _BACKENDS * _TURNS:
            [result] = run([backend], iterations=_PASSES * len(case.mix.sizes)).cases[0].results
            pairs[backend].append((result.time_ms, _replay_ms(backend, folder)))
    reported, replayed = ({x: statistics.median(pair[side] for pair in pairs[x]) for x in pairs} for side in (0, 1))
    for backend in _BACKENDS:
        error = reported[backend] / replayed[backend] - 1
        text = f"{backend} reports {reported[backend]:.1f} ms, and replays in {replayed[backend]:.1f} ({error:+.1%})"
        yield text, abs(error) <= _MOST_ERROR
    ours, theirs = (sorted(times, key=times.get) for times in (reported, replayed))
    yield f"the ranking is {', '.join(ours)}, and in the replay {', '.join(theirs)}", ours == theirs


if __name__ == "__main__":
    sys.exit(print_figures(parse_with_figures(argparse.ArgumentParser(description=__doc__), _MODELS).figures, _measure))
