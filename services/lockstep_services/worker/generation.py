"""Generates text greedily, with a key/value cache that never leaves the worker."""

import gc
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter_ns
from types import ModuleType

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Decoder, Job, Operator, Runner, Unsupported

_ALIGNMENT = 64
# The prompt and the step may each have threads of their own. Those that have finished spin for up to this long.
_PAUSE_S = 0.06


def _aligned_stack(count: int, shape: tuple[int, ...]) -> Array:
    """Returns zeros of float32 in `count` dense arrays, each aligned so that any engine can read it in place."""
    size = math.prod(shape)
    pitch = -(-4 * size // _ALIGNMENT) * _ALIGNMENT // 4
    memory = np.zeros(count * pitch + _ALIGNMENT, np.float32)
    start = -memory.ctypes.data % _ALIGNMENT // 4
    return memory[start : start + count * pitch].reshape(count, pitch)[:, :size].reshape(count, *shape)


def _aligned(shape: tuple[int, int]) -> Array:
    integers: Array = _aligned_stack(1, (shape[0], 2 * shape[1]))[0].view(np.int64)
    return integers


class _Graph:
    """Holds the exported model, compiled for one number of tokens and one size of cache."""

    def __init__(self, prepare: Callable[[Job], Runner], job: Job, name: str, length: int, slots: int) -> None:
        batch, (count, heads, width) = len(job.inputs["input_ids"]), json.loads(job.settings["cache"])
        self.ids, self.positions = _aligned((batch, length)), _aligned((batch, length))
        [self.mask], self.cache = _aligned_stack(1, (batch, slots)), _aligned_stack(count, (batch, heads, slots, width))
        self._inputs = {"input_ids": self.ids, "position_ids": self.positions, "cache_mask": self.mask}
        self._inputs |= {f"cache_{index}": part for index, part in enumerate(self.cache)}
        dims = {"batch": batch, "length": length, "slots": slots}
        # The client may have sent a graph for just these sizes.
        model = fixed if (fixed := job.model.with_name(f"{name}.onnx")).exists() else job.model
        self.runner = prepare(replace(job, model=model, inputs=self._inputs, dims=dims, cache=job.cache / name))
        self.is_shared = not self.runner.build.cannot_run and self.runner.share(self._inputs)

    def run(self) -> tuple[Array, Array]:
        if not self.is_shared:
            self.runner.load(self._inputs)
        self.runner.run()
        outputs = self.runner.outputs()
        return outputs["logits"], outputs["new_cache"]


class _ExportedDecoder(Decoder):
    """The graph gives only the keys and values of its own tokens, and those are written into the cache here."""

    def __init__(self, prepare: Callable[[Job], Runner], job: Job) -> None:
        self._length, new_tokens = job.inputs["input_ids"].shape[1], job.inputs["tokens"].shape[1]
        # Several engines refuse empty tensors, so the prompt gets one slot, which is masked.
        self._prompt = _Graph(prepare, job, "prompt", self._length, 1)
        self._prompt.positions[:] = np.arange(self._length)
        self._step, self._filled = _Graph(prepare, job, "step", 1, self._length + new_tokens - 2), 0
        first, self.build = self._prompt.runner.build, self._step.runner.build
        if first.cannot_run or first.remote_device:
            raise Unsupported("text is generated only on the machine that compiles the model")
        self.build.cached, self.build.any_shape = self.build.cached and first.cached, False
        self.build.notes = [*dict.fromkeys([*first.notes, *self.build.notes])]
        self.build.fallbacks = [*dict.fromkeys([*first.fallbacks, *self.build.fallbacks])]
        if not self._step.is_shared:
            self.build.notes.append("it cannot read the cache in place, so each step's time includes copying that")

    def start(self, prompt: Array) -> Array:
        self._prompt.ids[:] = prompt
        logits, new = self._prompt.run()
        step, self._filled = self._step, self._length
        step.cache[:, :, :, : self._length] = new
        step.mask[:, : self._length], step.mask[:, self._length :] = 1, 0
        return logits

    def step(self, tokens: Array) -> Array:
        step, place = self._step, self._filled
        step.ids[:, 0], step.positions[:] = tokens, place
        logits, new = step.run()
        # The last step's keys and values are never read, and have no slot.
        step.cache[:, :, :, place : place + 1], step.mask[:, place : place + 1] = new, 1
        self._filled += 1
        return logits

    def profile(self, runs: int) -> list[Operator]:
        return self._step.runner.profile(runs)


class GenerationRunner(Runner):
    """One run is a whole generation. Its input `tokens` says which token to feed at each step, or -1 for its own."""

    def __init__(self, adapter: ModuleType, job: Job) -> None:
        is_onnx = job.format == "onnx"
        self._decoder: Decoder = _ExportedDecoder(adapter.prepare, job) if is_onnx else adapter.prepare_decoder(job)
        self.build, self._logits = self._decoder.build, np.empty(0, np.float32)
        # There is one time for each run of the last call of `time`.
        self.first_tokens_ms: list[float] = []

    @property
    def kept_mb(self) -> float:
        """Returns the memory that holds the logits for the cross-check, which no deployment would need."""
        return self._logits.nbytes / 2**20

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._prompt, self._given = inputs["input_ids"], inputs["tokens"]

    def _generate(self, pause_s: float = 0) -> list[float]:
        """Returns the milliseconds that each token took."""
        times, given, tokens = [], self._given, self._prompt
        for index in range(given.shape[1]):
            if index < 2:
                time.sleep(pause_s)
            began = perf_counter_ns()
            logits = self._decoder.step(tokens) if index else self._decoder.start(tokens)
            tokens = np.where(given[:, index] < 0, logits.argmax(-1), given[:, index])
            times.append((perf_counter_ns() - began) / 1e6)
            if not self._logits.size:
                self._logits = np.empty((*given.shape, logits.shape[-1]), np.float32)
            self._logits[:, index] = logits
        return times

    def run(self) -> None:
        self._generate()

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        """Generates `samples` times, and returns the time of every token but each first."""
        gc.disable()
        try:
            runs = [self._generate(_PAUSE_S) for _ in range(samples)]
        finally:
            gc.enable()
        self.first_tokens_ms = [times[0] for times in runs]
        return [one for times in runs for one in times[1:]]

    def outputs(self) -> dict[str, Array]:
        return {"logits": self._logits}

    def profile(self, runs: int) -> list[Operator]:
        return self._decoder.profile(runs)
