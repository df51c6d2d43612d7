"""Calls TVM as its own users do. The function goes into reproducers as it is."""

from pathlib import Path
from typing import Any


def run_tvm(model: Path, inputs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    import numpy as np
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    loaded = onnx.load(model)
    for value in (value for value in loaded.graph.input if value.name in inputs):
        for dim, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False):
            dim.dim_value = size
    module = from_onnx(loaded)
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    results = [results] if len(loaded.graph.output) == 1 else results
    arrays = [value.numpy() if hasattr(value, "numpy") else np.array(value, np.int64) for value in results]
    return dict(zip([output.name for output in loaded.graph.output], arrays, strict=True))
