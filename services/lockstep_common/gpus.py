"""Asks the NVIDIA driver which GPUs this process can use, and says whether one suits an engine."""

import ctypes
from dataclasses import dataclass

# These are the driver's numbers for the two parts of a device's compute capability.
_CAPABILITY_ATTRIBUTES = (75, 76)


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
