"""Measures the CPUs' peak arithmetic rate and their bandwidth, as a process of its own.

LLVM compiles the loops for this CPU, so no library's choice of kernels limits them. Each burst is far shorter than a
time slice and only the best one counts, so other load does not either.
"""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from lockstep._schema.measurements import Bandwidth, Roofline
from lockstep_common.topology import one_cpu_per_core

# The last is larger than the caches of nearly all CPUs.
_SIZES = (64 << 10, 512 << 10, 2 << 20, 8 << 20, 32 << 20, 128 << 20, 512 << 20)
# These are the lanes of a vector, and the sums that are kept in registers. They suit AVX-512, AVX2, NEON and SSE.
_VECTOR_SHAPES = ((16, 24), (8, 12), (4, 24), (4, 12))
_STEPS_A_BURST, _BYTES_A_BURST = 50_000, 16 << 20
# A step of reading loads this many vectors of 16 floats.
_LOADS = 4
_ARITHMETIC_S, _BANDWIDTH_S = 0.3, 0.1
# This does some work, and returns how much.
_Burst = Callable[[], int]


def _loop(lanes: int, sums: int, step: Callable[[int, str], str]) -> str:
    """Returns a function in LLVM's language that takes `count` steps, each of which turns every sum into its `new`."""
    vector, each = f"<{lanes} x float>", range(sums)
    lines = [
        f"declare {vector} @llvm.fmuladd({vector}, {vector}, {vector})",
        "define void @run(ptr %data, i64 %count, i64 %mask, ptr %results) {",
        "start:",
        *(f"%first{n} = load volatile {vector}, ptr %results, align 4" for n in each),
        f"%factor = load {vector}, ptr %data, align 4",
        "br label %loop",
        "loop:",
        "%step = phi i64 [0, %start], [%next, %loop]",
        *(f"%sum{n} = phi {vector} [%first{n}, %start], [%new{n}, %loop]" for n in each),
        "%place = and i64 %step, %mask",
        *(step(n, vector) for n in each),
        "%next = add i64 %step, 1",
        "%done = icmp eq i64 %next, %count",
        "br i1 %done, label %end, label %loop",
        "end:",
        *(f"store volatile {vector} %new{n}, ptr %results, align 4" for n in each),
        "ret void",
        "}",
    ]
    return "\n".join(lines)


def _multiply_add(number: int, vector: str) -> str:
    return f"%new{number} = call {vector} @llvm.fmuladd({vector} %factor, {vector} %factor, {vector} %sum{number})"


def _read(number: int, vector: str) -> str:
    return (
        f"%at{number} = getelementptr [{_LOADS} x {vector}], ptr %data, i64 %place, i64 {number}\n"
        f"%new{number} = load volatile {vector}, ptr %at{number}, align 64"
    )


class _Compiled:
    def __init__(self, source: str) -> None:
        features = llvm.get_host_cpu_features().flatten()
        machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, opt=3)
        # The engine owns the code, and so has to stay alive.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
        self._function = signature(self._engine.get_function_address("run"))

    def __call__(self, data: np.ndarray, count: int, mask: int) -> None:
        results = np.zeros(16, np.float32)
        self._function(data.ctypes.data, count, mask, results.ctypes.data)


def _multiplying(kernel: _Compiled, lanes: int, sums: int) -> _Burst:
    factors = np.linspace(0.5, 1, 16, dtype=np.float32)

    def burst() -> int:
        kernel(factors, _STEPS_A_BURST, 0)
        return 2 * lanes * sums * _STEPS_A_BURST

    return burst


def _reading(kernel: _Compiled, size: int) -> _Burst:
    step_bytes = 64 * _LOADS
    steps = 1 << max(size // step_bytes, 1).bit_length() - 1  # The loop wraps round with a mask.
    buffer = np.ones(steps * step_bytes + 64, np.uint8)
    aligned = buffer[-buffer.ctypes.data % 64 :]
    count = max(_BYTES_A_BURST // step_bytes, steps)

    def burst() -> int:
        kernel(aligned, count, steps - 1)
        return count * step_bytes

    return burst


def _best_rates(cpus: list[int], seconds: float, make: Callable[[], _Burst]) -> float:
    """Runs bursts on all the CPUs at once, and returns the sum of each one's best rate, in billions a second."""

    def best(burst: _Burst) -> float:
        rates, until = list[float](), time.monotonic() + seconds
        while len(rates) < 3 or time.monotonic() < until:
            # The thread's own clock stands still while another process has its CPU.
            began = time.thread_time()
            rates.append(burst() / max(time.thread_time() - began, 1e-6))
        return max(rates) / 1e9

    with contextlib.ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [cpu])))
            for cpu in cpus
        ]
        bursts = [made.result() for made in [thread.submit(make) for thread in threads]]
        running = [thread.submit(best, burst) for thread, burst in zip(threads, bursts, strict=True)]
        return sum(one.result() for one in running)


def measure(cpus: list[int]) -> dict[str, object]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cores = [cpu for cpu in one_cpu_per_core() if cpu in cpus]  # The hyperthreads of a core share its arithmetic.
    peaks = []
    for lanes, sums in _VECTOR_SHAPES:
        kernel = _Compiled(_loop(lanes, sums, _multiply_add))
        peaks.append(_best_rates(cores, _ARITHMETIC_S, functools.partial(_multiplying, kernel, lanes, sums)))
    reader = _Compiled(_loop(16, _LOADS, _read))
    rates = [_best_rates(cpus, _BANDWIDTH_S, functools.partial(_reading, reader, size // len(cpus))) for size in _SIZES]
    # Less data is never slower to read, whatever a noisy measurement says.
    bandwidths = [Bandwidth(bytes=size, gb_s=round(max(rates[index:]), 2)) for index, size in enumerate(_SIZES)]
    return Roofline(threads=len(cpus), gflops=round(max(peaks), 2), bandwidths=bandwidths).model_dump()
