"""Selects a graph's optimisations. A default that is wrong or slow is dropped, but a requested one never is."""

import contextlib
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import megengine
import numpy as np
from megengine.utils import comp_graph_tools

from lockstep_common.host import cpu_features
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Job, Unsupported
from lockstep_services.engine_api.timing import time_calls
from lockstep_services.engines.megengine.executable import REWRITES, Executable, open_graph

FAST_PATH = ("nchw88", "fuse-conv-bias-nonlinearity", "fast-run", "weight-preprocess")
# Without nchw88, fast-run spends minutes on algorithms that never win.
_WITHOUT_NCHW88 = ("fuse-conv-bias-nonlinearity", "weight-preprocess")
_KERNEL_OPTIONS = ("fast-run", "weight-preprocess", "reproducible")
# This maps each layout to the hardware that it is made for.
_LAYOUTS = {
    "nchw88": "x86", "nchw44": "Arm", "nchw44-dot": "Arm", "nchw4": "NVIDIA", "nchw32": "NVIDIA", "chwn4": "NVIDIA",
    "hwcd4": "OpenCL",
}  # fmt: skip
_SLOWER = "is slower"
_FATAL = "ends the process on AMD's CPUs with AVX-512"
# This is half the cross-check's tolerance, so that the fast path alone cannot exceed that.
_FAST_PATH_TOLERANCE = 5e-5
# nchw88 is dropped if it costs both this share and this long. A smaller gap may be noise.
_CLEAR_SHARE, _CLEAR_MS = 0.1, 0.1
# The two layouts take turns for this long, within these numbers of rounds.
_TIMING_MS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1000, 3, 30
# A naive kernel shows in one call, and is not worth a second.
_FAR_SLOWER = 20


def _is_close(fast: Array, plain: Array) -> bool:
    if fast.shape != plain.shape or plain.dtype.kind != "f":
        return bool(np.array_equal(fast, plain))
    ordinary = np.abs(plain) < 1e30
    error = np.linalg.norm(fast[ordinary].astype(np.float64) - plain[ordinary])
    return bool(
        np.allclose(fast[~ordinary], plain[~ordinary], equal_nan=True)
        and error <= _FAST_PATH_TOLERANCE * np.linalg.norm(plain[ordinary].astype(np.float64))
    )


def _layout(variable: Any) -> str:
    try:
        return f"{variable.dtype}{variable.shape}"
    except RuntimeError:
        # A workspace, such as a batch norm's, has a type that NumPy lacks.
        return "workspace"


@dataclass(frozen=True)
class OptimisationSelector:
    """Tries the default optimisations from the fastest set down, and keeps the first that is correct and pays."""

    job: Job
    file: Path
    outputs: slice | Sequence[str]
    feeds: Mapping[str, Array]

    def choose(self) -> tuple[list[str], list[str], list[str]]:
        """Returns the optimisations, notes on them for the report, and those that were dropped for a fault."""
        job = self.job
        asked = [name for name in (*REWRITES, *_KERNEL_OPTIONS) if job.flag(name)]
        if not job.flag("optimize-for-inference", True) and (clash := set(asked) & set(REWRITES)):
            raise Unsupported(f"{min(clash)} is part of optimize-for-inference, which is off")
        if "nchw88" in asked and self._nchw88_is_fatal():
            raise Unsupported(f"with nchw88 the graph {_FATAL}")
        candidates = list(dict.fromkeys(self._with_asked(defaults) for defaults in self._defaults(asked)))
        notes, fallbacks = list[str](), list[str]()
        while len(candidates) > 1 and (fault := self._problem_with(candidates)):
            dropped = [name for name in candidates.pop(0) if name not in candidates[0] and name in FAST_PATH]
            notes.append(f"ran without {' and '.join(dropped)}: with them the graph {fault}")
            fallbacks += [] if fault == _SLOWER else dropped
        for name in asked:
            # A note is only advice. If MegEngine cannot apply the optimisation, compiling says so.
            with contextlib.suppress(Exception):
                notes += filter(None, [self._note_on(name, candidates[0])])
        return list(candidates[0]), notes, fallbacks

    def as_exported(self, saved: list[str]) -> tuple[list[str], list[str], list[str]]:
        """Returns what `choose` does, for the optimisations of an export, which may come from another CPU."""
        if "nchw88" not in saved or not self._nchw88_is_fatal():
            return saved, [], []
        dropped = [name for name in saved if name in FAST_PATH and name not in _WITHOUT_NCHW88]
        note = f"ran without {' and '.join(dropped)}: with them the graph {_FATAL}"
        return [name for name in saved if name not in dropped], [note], dropped

    def is_at_fault(self, failed: Collection[str]) -> bool:
        """Says whether optimisations that have failed are made for this device, and the graph runs without any."""
        here = self._hardware
        if any(_LAYOUTS.get(name, here) != here or (name.startswith("io") and here == "x86") for name in failed):
            return False
        try:
            Executable(self.file, self.outputs, ["no-graph-opt"])(self.feeds)
        except Exception:
            return False
        return True

    @property
    def _hardware(self) -> str:
        return "NVIDIA" if self.job.device == "cuda" else "x86" if platform.machine() == "x86_64" else "Arm"

    def _defaults(self, asked: Collection[str]) -> list[Sequence[str]]:
        job = self.job
        if job.flag("stock"):
            return [()]
        if job.device == "cuda":
            # nchw88 is a layout for CPUs.
            return [(*_WITHOUT_NCHW88, "fast-run"), _WITHOUT_NCHW88, ()]
        has_nchw88 = job.flag("nchw88", not set(asked) & {*_LAYOUTS, "io16xc32", "ioc16"})
        if has_nchw88 and job.flag("optimize-for-inference", True):
            return [FAST_PATH, _WITHOUT_NCHW88, ()]
        return [_WITHOUT_NCHW88, ()]

    def _with_asked(self, defaults: Sequence[str]) -> tuple[str, ...]:
        job = self.job
        names = [name for name in (*REWRITES, *_KERNEL_OPTIONS) if job.flag(name, name in defaults)]
        if job.flag("optimize-for-inference", bool(set(names) - {"reproducible"})):
            names.append("optimize-for-inference")
        else:
            names = [name for name in names if name not in REWRITES]
        if not job.flag("graph-opt", True):
            names.append("no-graph-opt")
        return tuple(names)

    def _operators(self, optimisations: Collection[str]) -> list[tuple[str, str, list[str]]]:
        operators = comp_graph_tools.get_oprs_seq(open_graph(self.file, self.outputs, optimisations)[1], False, False)
        return [(one.type, one.params, [*map(_layout, one.outputs)]) for one in operators]

    def _has(self, *kinds: str) -> bool:
        return any(kind.startswith(kinds) for kind, _, _ in self._operators(()))

    def _nchw88_is_fatal(self) -> bool:
        """Says whether nchw88 would end the process.

        Where it finds AVX-512, the MKL-DNN inside MegEngine asks for Intel's core count, and exits without one.
        """
        is_affected = {"avx512f", "sse4a"} <= cpu_features() and int(megengine.__version__.split(".")[1]) <= 13
        return is_affected and self.job.device == "cpu" and self._has("Conv")

    def _is_slower(self, optimisations: Sequence[str], others: Sequence[str]) -> bool:
        """Says whether the graph's best time is clearly longer with the first set than with the second."""
        # Fast-run would time a naive kernel many times over.
        sets = ([name for name in one if name != "fast-run"] for one in (optimisations, others))
        graphs = [Executable(self.file, self.outputs, one) for one in sets]
        for graph in graphs:
            graph.load(self.feeds)
        rounds: list[list[float]] = []
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _TIMING_MS):
            rounds.append([time_calls(graph.run, 1, 1)[0] for graph in graphs])
            if rounds[0][0] > max(_FAR_SLOWER * rounds[0][1], _TIMING_MS):
                break
        first, second = np.min(rounds, axis=0)
        return bool(first - second > max(_CLEAR_SHARE * second, _CLEAR_MS))

    def _problem_with(self, candidates: Sequence[Sequence[str]]) -> str:
        """Says what goes wrong with the first of these sets of optimisations, or returns an empty string."""
        optimisations, following, asked = candidates[0], candidates[1], candidates[-1]
        if "nchw88" in optimisations and self._nchw88_is_fatal():
            return _FATAL
        self.job.progress("checking the fast path against the plain graph")
        # Which layout is faster depends on the CPU and on the graph, which has to convert to it and back.
        if "nchw88" in {*optimisations} - {*following} and self._has("Conv") and not self.job.flag("reproducible"):
            with contextlib.suppress(RuntimeError):  # The check below meets the error again.
                if self._is_slower(optimisations, following):
                    return _SLOWER
        # The given inputs may be too regular, all zeros say, to show a wrong layout.
        random = np.random.default_rng(0)
        noisy = {k: random.random(v.shape, np.float32) if v.dtype.kind == "f" else v for k, v in self.feeds.items()}
        try:
            # Half precision was asked for, and is no fault of the defaults.
            plain = Executable(self.file, self.outputs, asked if {"io16xc32", "ioc16"} & set(asked) else ())
            fast = Executable(self.file, self.outputs, optimisations)
            results = [(fast(feeds), plain(feeds)) for feeds in (self.feeds, noisy)]
        except RuntimeError:
            return "raises an error"
        return "" if all(all(map(_is_close, *pair)) for pair in results) else "gives other outputs"

    def _note_on(self, name: str, chosen: Sequence[str]) -> str:
        """Says why a requested optimisation does not help here, or returns an empty string."""
        here = self._hardware
        if name in _KERNEL_OPTIONS:
            is_idle = not self._has("Conv", "MatrixMul", "BatchedMatrixMul", "Pooling")
            return f"{name} does nothing: the graph has no operator with a choice of algorithms" if is_idle else ""
        if self._operators(chosen) == self._operators([other for other in chosen if other != name]):
            return f"{name} does nothing to this graph on this device"
        if _LAYOUTS.get(name, here) != here:
            return f"{name} is a layout for {_LAYOUTS[name]} devices, and has no fast kernels here"
        if name.startswith("io") and here == "x86":
            return f"{name} has no fast kernels on x86, which lacks float16 arithmetic"
        return ""
