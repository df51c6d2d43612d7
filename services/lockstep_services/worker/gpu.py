"""Confines a worker to the GPU that it was asked to use."""

import functools
import os

from lockstep_common.gpus import gpus
from lockstep_services.engine_api.adapter import Unavailable


# It is cached because a second call would see only the one GPU that is left.
@functools.cache
def select_gpu(device: str, *, tf32: bool) -> str:
    """Hides every other GPU, so that no engine picks one by itself. Returns the name of this one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if device == "cpu":
        return ""
    number = int(device.partition(":")[2] or 0)
    os.environ["CUDA_VISIBLE_DEVICES"] = str(number) if visible is None else "".join(visible.split(",")[number:][:1])
    if not tf32:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if not (found := gpus()):
        raise Unavailable(f"there is no GPU {device} here")
    return found[0].name
