"""Makes a model of one task, for a trial to compile and time."""

from typing import Any

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm_lockstep.compat import tensor_type
from lockstep_services.engines.tvm_lockstep.tasks import Task


def input_shape(task: Task) -> tuple[int, ...]:
    return (task.left[0], *task.window.source, task.left[-1]) if task.window else task.left


def module_of(task: Task) -> Any:
    """Returns a Relax module. An image comes and goes channels-last, as it does inside a model."""
    builder, x = relax.BlockBuilder(), relax.Var("x", tensor_type(input_shape(task), "float32"))
    weights = np.random.default_rng(0).standard_normal(task.right, np.float32)
    with builder.function("main", [x]):
        with builder.dataflow():
            if window := task.window:
                rank = len(window.kernel)
                weights = weights.reshape(task.right[-1], -1, *window.kernel)
                image = relax.op.permute_dims(x, (0, rank + 1, *range(1, rank + 1)))
                convolve = getattr(relax.op.nn, f"conv{rank}d")
                y = convolve(image, relax.const(weights), window.stride, window.padding, window.dilation, task.groups)
                y = relax.op.permute_dims(y, (0, *range(2, rank + 2), 1))
            else:
                y = relax.op.matmul(x, relax.const(weights))
            result = builder.emit_output(y)
        builder.emit_func_output(result)
    return builder.get()
