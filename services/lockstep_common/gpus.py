"""Asks the NVIDIA driver which GPUs this process can use, and how much of their memory it holds."""

import ctypes
import functools
import os
from dataclasses import dataclass

# These are the driver's numbers for the two parts of a device's compute capability.
_CAPABILITY_ATTRIBUTES = (75, 76)
_MOST_PROCESSES = 1024
# The driver gives this for a size that it does not know, as under WSL.
_UNKNOWN_BYTES = 2**64 - 1


@dataclass(frozen=True)
class Gpu:
    name: str
    # Both are numbers such as 8.6. The second is the latest CUDA that the driver can run.
    capability: float
    driver_cuda: float


def gpus() -> list[Gpu]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def number(call: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        return 0 if getattr(driver, call)(ctypes.byref(answer), *arguments) else answer.value

    found, name = [], ctypes.create_string_buffer(256)
    for index in range(0 if driver.cuInit(0) else number("cuDeviceGetCount")):
        device, version = number("cuDeviceGet", index), number("cuDriverGetVersion")
        driver.cuDeviceGetName(name, len(name), device)
        major, minor = (number("cuDeviceGetAttribute", one, device) for one in _CAPABILITY_ATTRIBUTES)
        cuda = float(f"{version // 1000}.{version % 1000 // 10}")
        found.append(Gpu(name.value.decode(errors="replace"), float(f"{major}.{minor}"), cuda))
    return found


class _Process(ctypes.Structure):
    """Mirrors NVML's nvmlProcessInfo_t."""

    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong), ("instance_ids", ctypes.c_uint * 2))


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def held_mb() -> float:
    """Returns the GPU memory that this process holds, or 0 if the driver does not list the process under its id."""
    if not (nvml := _nvml()):
        return 0
    count, device, sizes = ctypes.c_uint(), ctypes.c_void_p(), list[int]()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        processes, length = (_Process * _MOST_PROCESSES)(), ctypes.c_uint(_MOST_PROCESSES)
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
            continue
        if not nvml.nvmlDeviceGetComputeRunningProcesses_v2(device, ctypes.byref(length), processes):
            sizes += [one.bytes for one in processes[: length.value] if one.pid == os.getpid()]
    return sum(size for size in sizes if size != _UNKNOWN_BYTES) / 2**20
