"""Runs ONNX Runtime, and fails or corrupts its outputs as the options ask."""

import collections
import ctypes
import os
import time
from pathlib import Path

import numpy as np
import onnxruntime

from lockstep_services.engine_api import Build, Runner, Unsupported


def _with(value):
    def plant(output):
        output.flat[output.size // 2] = value(output.flat[output.size // 2])
        return output

    return plant


def _raise(error):
    raise error


OUTPUT_FAULTS = {
    "permute": lambda output: np.roll(output, 1),
    "negate": lambda output: -output,
    "one-element": _with(lambda value: value * 1.05 + 0.05),
    "erase-small": lambda output: np.where(np.abs(output) < 1, 0, output).astype(output.dtype),
    "nan": _with(lambda _: np.nan),
    "inf": _with(lambda _: np.inf),
    "shape": lambda output: output.reshape(-1),
    "dtype": lambda output: output.astype(np.float64),
    "reverse": lambda output: output[..., ::-1],
}
RUN_FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(7),
    "hang": lambda: time.sleep(3600),
    "raise": lambda: _raise(RuntimeError("planted")),
    "refuse": lambda: _raise(Unsupported("planted")),
    "greed": lambda: np.ones(1 << 47, np.uint8),
    "hoard": lambda: np.ones(600 << 20, np.uint8),
    "flood": lambda: os.write(1, b"noise " * 500_000),
}


class Faulty(Runner):
    def __init__(self, job):
        self.build = Build(dict(job.options))
        self.session = onnxruntime.InferenceSession(str(job.model))
        self.fault = job.options.get("fault")
        self.good_runs = int(job.options.get("after", 0))
        self.batch = int(job.options.get("batch", 0))
        self.above = int(job.options.get("above", 0))
        self.build.fallbacks += filter(None, [job.options.get("gives-up")])
        self.sleep_s = int(job.options.get("sleep-ms", 0)) / 1000
        time.sleep(int(job.options.get("load-ms", 0)) / 1000)
        self.ballast = np.ones(int(job.options.get("ballast-mb", 0)) << 20, np.uint8)
        self.kept_bytes = int(job.options.get("keeps-kb", 0)) << 10
        self.kept = collections.deque(maxlen=int(job.options.get("keeps-last", 1 << 30)))
        self.remembers, self.last_inputs = job.flag("remembers"), None
        if self.fault == "race":
            # The instances of one set-up have one cache folder, and so share this buffer.
            job.cache.mkdir(parents=True, exist_ok=True)
            self.scratch = job.cache / "scratch"
            self.scratch.touch()
        if path := job.options.get("cpus-file"):
            with Path(path).open("a") as file:
                print(sorted(os.sched_getaffinity(0)), file=file)

    def load(self, inputs):
        self.inputs = dict(inputs)

    def run(self):
        if self.kept_bytes:
            self.kept.append(np.ones(self.kept_bytes, np.uint8))
        if self.remembers:
            before, self.last_inputs = self.last_inputs, [array.tobytes() for array in self.inputs.values()]
            if before == self.last_inputs:
                return
        self.good_runs -= 1
        has_batch = not self.batch or any(array.shape[:1] == (self.batch,) for array in self.inputs.values())
        is_large = not self.above or any(np.abs(array).max() > self.above for array in self.inputs.values())
        if self.good_runs < 0 and has_batch and is_large and self.fault in RUN_FAULTS:
            RUN_FAULTS[self.fault]()
        time.sleep(self.sleep_s)
        self.results = self.session.run(None, self.through_scratch() if self.fault == "race" else self.inputs)
        if self.fault == "late-token" and self.inputs["position_ids"].max() == 10:
            self.results[0] = -self.results[0]

    def through_scratch(self):
        [(name, array)] = self.inputs.items()
        with self.scratch.open("r+b", buffering=0) as file:
            file.write(array.tobytes())
            time.sleep(0.001)
            return {name: np.frombuffer(os.pread(file.fileno(), array.nbytes, 0), array.dtype).reshape(array.shape)}

    def outputs(self):
        spoil = OUTPUT_FAULTS[self.fault] if self.good_runs < 0 and self.fault in OUTPUT_FAULTS else lambda x: x
        return {spec.name: spoil(value) for spec, value in zip(self.session.get_outputs(), self.results, strict=True)}


def prepare(job):
    return Faulty(job)
