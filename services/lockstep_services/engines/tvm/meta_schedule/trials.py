"""Builds and times one scheduled function."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from lockstep_services.engines.tvm.devices import DeviceSession
from lockstep_services.engines.tvm.targets import Target

_TURN_S = 0.003
_ROUNDS = 3
# A schedule that seems to win is timed for longer, or the luckiest of many would be taken for the best.
_CONFIRMATION_ROUNDS = 25
# One that takes this many times as long as its rival is not timed again.
_HOPELESS = 2.0


def _argument(buffer: Any, session: DeviceSession) -> Any:
    shape, dtype = [*map(int, buffer.shape)], str(buffer.dtype)
    # One is a valid divisor, and zero a valid index.
    return session.tensor(np.full(shape, 1 if "float" in dtype else 0, dtype))


def _buffers(function: Any) -> list[Any]:
    return [getattr(function, "buffer_map", {}).get(one, one) for one in function.params]


def _with_packed_weights(function: Any) -> Any:
    """Returns the function that takes its weights packed, split off as it is when the model is compiled."""
    tensor_type = getattr(relax, "TensorStructInfo", None) or relax.TensorType
    *taken, given = (tensor_type(buffer.shape, str(buffer.dtype)) for buffer in _buffers(function))
    arguments = [relax.Var(f"argument{index}", kind) for index, kind in enumerate(taken)]
    builder = relax.BlockBuilder()
    name = builder.add_func(function.without_attr("global_symbol"), "kernel")
    with builder.function("caller", arguments):
        builder.emit_func_output(builder.emit(relax.call_tir(name, arguments, given)))
    parts = relax.transform.SplitLayoutRewritePreproc()(builder.get())
    packed = (part for name, part in parts.functions.items() if name.name_hint.endswith("_prepacked"))
    return next(packed, function).with_attr("global_symbol", "main")


class Kernel:
    """Holds a function on the device, with its arguments. Its library is built unless `path` has it."""

    def __init__(self, module: Any, path: Path, target: Target, session: DeviceSession) -> None:
        function = _with_packed_weights(module["main"])
        if not path.exists():
            partial = path.with_name(f"partial-{path.name}")
            tvm.tirx.build(function, target.tvm_target).export_library(str(partial), fcompile=target.link)
            partial.rename(path)
        self._arguments = [_argument(buffer, session) for buffer in _buffers(function)]
        self._library = session.load(path)
        self._device = session.device
        self.first_s = self._seconds(1)
        self._calls = min(max(round(_TURN_S / self.first_s), 1), 2000)

    def _seconds(self, calls: int) -> float:
        return float(self._library.time_evaluator("main", self._device, calls)(*self._arguments).mean) or 1e-9

    def seconds(self) -> float:
        return self._seconds(self._calls)


def own_seconds(kernel: Kernel) -> float:
    return statistics.median(kernel.seconds() for _ in range(_ROUNDS))


def relative_time(kernel: Kernel, rival: Kernel, to_beat: float) -> float:
    """Returns the kernel's time divided by its rival's. They take turns, since a machine's speed drifts."""
    ratios = [kernel.first_s / rival.first_s]
    while statistics.median(ratios) < (_HOPELESS if len(ratios) < _ROUNDS else to_beat):
        ratios.append(kernel.seconds() / rival.seconds())
        if len(ratios) == _CONFIRMATION_ROUNDS:
            break
    return statistics.median(ratios)
