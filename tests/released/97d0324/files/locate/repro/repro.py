"""Runs model.onnx on two inference backends, with the engines alone, and exits 1 if they differ.

    python repro.py

It needs NumPy and at least one of the engines; versions.txt has what was installed. For an engine that is not
installed, its saved outputs stand in.
"""

import faulthandler
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

HERE = Path(__file__).absolute().parent


def run_tvm(model, inputs, settings):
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


def run_export(model, inputs, settings):
    """The folder holds what the engine was given after the model's conversion, and a script that runs it."""
    import json
    import os
    import runpy

    folder = HERE / settings["folder"]
    saved = json.loads((folder / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    return runpy.run_path(str(folder / "run.py"))["run"](folder, saved, inputs)


BACKENDS = [
    {
        "label": 'megengine',
        "package": 'megengine',
        "version": '1.13.0',
        "run": run_export,
        "settings": {'folder': 'megengine'},
        "saved": 'outputs-megengine.npz',
    },
    {
        "label": 'tvm',
        "package": 'apache-tvm',
        "version": '0.27.0.post1',
        "run": run_tvm,
        "settings": {'options': {'mcpu': 'znver5', 'stock': 'false', 'target': 'host'}, 'threads': 2, 'dims': {}},
        "saved": 'outputs-tvm.npz',
    },
]
# The largest error that still agrees, for each output.
LIMITS = {'u': 4.29e-05}


def installed(package):
    try:
        return metadata.version(package) if package else None
    except metadata.PackageNotFoundError:
        return None


def outputs_of(backend, inputs):
    version, other = installed(backend["package"]), BACKENDS[backend is BACKENDS[0]]
    # Of two releases of one engine, an environment holds one. An unknown release stands in for the second.
    is_the_other = other["package"] == backend["package"] and version != backend["version"]
    if backend["run"] and version and not (is_the_other and (version == other["version"] or backend is BACKENDS[0])):
        print(f"{backend['label']}: running {backend['package']} {version}", flush=True)
        return backend["run"](HERE / "model.onnx", inputs, backend["settings"])
    print(f"{backend['label']}: {'using its saved outputs' if backend['saved'] else 'it cannot be run here'}")
    return dict(np.load(HERE / backend["saved"])) if backend["saved"] else None


def differs(name, first, second):
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        print(f"{name}: {first.dtype} {first.shape} against {second.dtype} {second.shape}")
        return True
    is_float = first.dtype.kind == "f"
    off = ~np.isclose(first, second, 0, LIMITS[name], equal_nan=True) if is_float else first != second
    print(f"{name}: {off.sum()} of {off.size} values differ")
    for index in map(tuple, np.argwhere(off)[:5].tolist()):
        print(f"  at {list(index)}: {first[index]!s} against {second[index]!s}")
    return bool(off.any())


if __name__ == "__main__":
    faulthandler.enable()
    first, second = (outputs_of(backend, dict(np.load(HERE / "inputs.npz"))) for backend in BACKENDS)
    if first is None or second is None:
        print("There is nothing to compare.")
        sys.exit(2)
    sys.exit(1 if sum(differs(name, first[name], second[name]) for name in LIMITS) else 0)
