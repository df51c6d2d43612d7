"""Implements the `describe` transform for a compiled library."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import tvm

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, refusing
from lockstep_services.engine_api.signature import Hints, Input, write_signature

# The virtual machine has no call that gives its parameters' types, but its messages for a wrong one hold them.
_PARAMETER = re.compile(
    rb'fn=main, loc=param\[(\d+)\], param=([^,]+), annotation=R\.Tensor\(\(([^)]*)\), dtype="(\w+)"'
)
_SYMBOLIC_SIZE = 2


def _declared(library: Path) -> dict[int, Input]:
    found = {}
    for position, name, shape, dtype in _PARAMETER.findall(library.read_bytes()):
        sizes = filter(None, (size.strip(' "') for size in shape.decode().split(",")))
        dims: list[int | str] = [int(size) if size.isdecimal() else size for size in sizes]
        example = [dim if isinstance(dim, int) else _SYMBOLIC_SIZE for dim in dims]
        found[int(position)] = Input(name.decode(), dtype.decode(), dims, example)
    return found


def _of_graph_executor(job: TransformJob) -> tuple[str, list[Path]]:
    from tvm.contrib import graph_executor

    with refusing("this TVM cannot load it as a library for the graph executor on this machine"):
        library = tvm.runtime.load_module(str(job.source))
        executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
        shapes, dtypes = executor.get_input_info()
        # The executor counts the weights among its inputs.
        weights = set(map(str, library["get_graph_params"]().keys()))
    names = sorted(set(map(str, shapes)) - weights, key=executor.get_input_index)
    inputs = [Input(name, str(dtypes[name]), [*map(int, shapes[name])]) for name in names]
    outputs = [f"output_{index}" for index in range(executor.get_num_outputs())]
    return write_signature(job, inputs, outputs, [], {"inputs": json.dumps(names), "outputs": json.dumps(outputs)})


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    if importlib.util.find_spec("tvm.relay"):
        return _of_graph_executor(job)
    with refusing("this TVM cannot load it as a Relax library for this machine"):
        machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(job.source)), tvm.cpu())
        count = machine.module["get_function_arity"]("main")
    declared, hints = _declared(job.source), Hints.of(job).inputs
    if len(declared) == count:
        inputs = [declared[position] for position in range(count)]
    elif len(hints) == count:
        inputs = [Input(one.name or "input", one.dtype or "float32", one.dims, one.example) for one in hints]
    else:
        raise Unsupported(f"it does not say what its {count} inputs are: pass --inputs, with them in order")
    with refusing("it does not run"):
        results = machine["main"](*(tvm.runtime.tensor(np.zeros(one.example, one.dtype)) for one in inputs))
    is_single = hasattr(results, "numpy") or isinstance(results, tvm.runtime.ShapeTuple)
    outputs = ["output"] if is_single else [f"output_{index}" for index in range(len(results))]
    # An export of Lockstep's has the names that the ONNX model had.
    beside = job.source.with_name("model.json")
    saved = json.loads(beside.read_text(encoding="utf-8")) if beside.exists() else {}
    if isinstance(saved, dict) and saved.get("library") == job.source.name:
        inputs = [
            Input(name, one.dtype, one.dims, one.example) for name, one in zip(saved["inputs"], inputs, strict=True)
        ]
        outputs = saved["outputs"]
    settings = {"inputs": json.dumps([one.name for one in inputs]), "outputs": json.dumps(outputs)}
    return write_signature(job, inputs, outputs, [], settings)
