"""Loads a job's ONNX model for an engine that compiles for fixed shapes."""

from typing import TYPE_CHECKING

from lockstep_services.engine_api.adapter import Job

if TYPE_CHECKING:
    import onnx


def load_with_shapes(job: Job) -> "onnx.ModelProto":
    """Returns the model with its inputs fixed to the job's shapes, and no initializer listed as an input."""
    # Not every engine's environment has onnx, and it is slow to import.
    import onnx

    model = onnx.load(job.model, format="protobuf")
    real_inputs = [value for value in model.graph.input if value.name in job.inputs]
    for value in real_inputs:
        shape = value.type.tensor_type.shape
        shape.Clear()
        shape.SetInParent()
        for size in job.inputs[value.name].shape:
            shape.dim.add().dim_value = size
    del model.graph.input[:]
    model.graph.input.extend(real_inputs)
    # Before IR version 4, initializers had to be inputs.
    model.ir_version = max(model.ir_version, 4)
    return model
