"""Calls TVM as its own users do. The function goes into reproducers as it is."""

from pathlib import Path
from typing import Any


def run_tvm(model: Path, inputs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    import sys
    import types

    import numpy as np
    import onnx
    import tvm

    loaded = onnx.load(model)
    for value in (value for value in loaded.graph.input if value.name in inputs):
        for dim, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False):
            dim.dim_value = size
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    if settings["options"].get("pipeline") == "relay":
        from tvm import relay
        from tvm.contrib import graph_executor

        # Relay's importer reads a table that onnx has since removed.
        table = {kind: onnx.helper.tensor_dtype_to_np_dtype(kind) for kind in onnx.helper.get_all_tensor_dtypes()}
        vars(sys.modules.setdefault("onnx.mapping", types.ModuleType("mapping")))["TENSOR_TYPE_TO_NP_TYPE"] = table
        with tvm.transform.PassContext(opt_level=3):
            built = relay.build(relay.frontend.from_onnx(loaded)[0], target)
        executor = graph_executor.GraphModule(built["default"](tvm.cpu()))
        executor.run(**inputs)
        return {output.name: executor.get_output(index).numpy() for index, output in enumerate(loaded.graph.output)}
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(loaded)
    machine = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    results = [results] if len(loaded.graph.output) == 1 else results
    arrays = [value.numpy() if hasattr(value, "numpy") else np.array(value, np.int64) for value in results]
    return dict(zip([output.name for output in loaded.graph.output], arrays, strict=True))
