"""Compiles as `tvm.compile` does when it is given nothing else."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, te

from lockstep_services.engine_api.adapter import Unavailable, refusing
from lockstep_services.engines.tvm.targets import Target


def with_a_kernel(module: Any) -> Any:
    """Adds an unused kernel. A module that only reshapes has no LLVM part, and exporting it would need a C compiler."""
    source = te.placeholder((1,))
    kernel = te.create_prim_func([source, te.compute((1,), lambda index: source[index])])
    module = module.clone()
    module["lockstep_unused"] = kernel.with_attr("global_symbol", "lockstep_unused")
    return module


def _for_core_ml(module: Any) -> Any:
    if not shutil.which("xcrun"):
        raise Unavailable("Core ML models are compiled by Xcode, which is not here")
    from tvm.relax.backend.metal.coreml import partition_for_coreml

    return relax.transform.RunCodegen()(partition_for_coreml(module))


def compile_stock(module: Any, library: Path, target: Target) -> None:
    """Compiles with TVM's own pipeline, which fuses and schedules only for a GPU."""
    if target.accelerator == "coreml":
        module = _for_core_ml(module)
    with refusing("TVM cannot compile the model"):
        is_gpu = target.accelerator in ("cuda", "metal")
        module = relax.transform.DecomposeOpsForInference()(module) if is_gpu else with_a_kernel(module)
        # NVRTC compiles for the current target, and without one for this machine's first GPU.
        with target.tvm_target if target.accelerator == "cuda" else contextlib.nullcontext():
            executable = tvm.compile(module, target.tvm_target)
    executable.export_library(str(library), fcompile=target.link)
