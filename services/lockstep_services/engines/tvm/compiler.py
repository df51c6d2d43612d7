"""Compiles ONNX to a library. Both pipelines start from TVM's own importer, so its faults show in both."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax, te
from tvm.relax.frontend.onnx import from_onnx

from lockstep_services.engine_api.adapter import Unavailable, Unsupported, last_line, refusing
from lockstep_services.engine_api.onnx_models import failing_node
from lockstep_services.engines.tvm.cpu import Cpu, Tile
from lockstep_services.engines.tvm.half_precision import widen
from lockstep_services.engines.tvm.lowering import lower_to_kernels, simplify
from lockstep_services.engines.tvm.quantized import Quantization
from lockstep_services.engines.tvm.schedules import schedule_module
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm.tasks import ChooseTile, Task


def import_model(model: onnx.ModelProto) -> Any:
    try:
        return from_onnx(model)
    except Exception as error:
        # The check for unknown operators lists them, and fails only after its loop has passed every node.
        what = "the model" if "following operators" in str(error) else failing_node(error)
        raise Unsupported(f"TVM's importer cannot take {what}: {last_line(error)}") from error


def _lowered(module: Any, cpu: Cpu, choose: ChooseTile, quantization: Quantization) -> Any:
    passes = relax.transform
    module = passes.CanonicalizeBindings()(passes.DecomposeOpsForInference()(module))
    module = simplify(passes.CanonicalizeBindings()(widen(simplify(module, quantization))), quantization)
    module = passes.CanonicalizeBindings()(passes.FoldConstant()(module))
    return lower_to_kernels(module, cpu, choose, quantization)


def tasks_of(module: Any, cpu: Cpu) -> Counter[Task]:
    """Returns a module's tasks, with the number of times that each occurs."""
    tasks: Counter[Task] = Counter()

    def count(task: Task) -> Tile:
        tasks[task] += 1
        return task.tiles(cpu)[0]

    _lowered(module, cpu, count, Quantization())
    return tasks


def optimise(module: Any, cpu: Cpu, tiles: Mapping[str, Tile], quantization: Quantization | None = None) -> Any:
    """Lowers, fuses and schedules a module. `tiles` overrides the rules' choice, by task name."""
    passes = relax.transform
    module = _lowered(
        module, cpu, lambda task: tiles.get(task.name) or task.tiles(cpu)[0], quantization or Quantization()
    )
    with cpu.target:
        for step in (
            # An alias would end a fusion.
            passes.CanonicalizeBindings(),
            passes.DeadCodeElimination(),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            passes.LegalizeOps(),
            passes.AnnotateTIROpPattern(),
            passes.FuseOps(),
            passes.FuseTIR(),
        ):
            module = step(module)
        return schedule_module(module, cpu)


def _with_a_kernel(module: Any) -> Any:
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
        module = relax.transform.DecomposeOpsForInference()(module) if is_gpu else _with_a_kernel(module)
        executable = tvm.compile(module, target.tvm_target)
    executable.export_library(str(library), fcompile=target.link)


def compile_with_schedules(module: Any, library: Path, target: Target, tiles: Mapping[str, Tile]) -> Quantization:
    """Returns what became of its quantized products. If their integer kernels fail, they run in float."""
    quantization = Quantization()
    try:
        executable = tvm.compile(_with_a_kernel(optimise(module, target.cpu, tiles, quantization)), target.tvm_target)
    except Exception:
        if not quantization.integer_products:
            raise
        quantization = Quantization(uses_integers=False)
        executable = tvm.compile(_with_a_kernel(optimise(module, target.cpu, tiles, quantization)), target.tvm_target)
    executable.export_library(str(library), fcompile=target.link)
    return quantization
