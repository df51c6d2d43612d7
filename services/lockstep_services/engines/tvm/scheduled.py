"""Compiles with TVM's own passes for the CPU, and puts scheduled functions in between its fusion and its lowering."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.schedules.loops import schedulable
from lockstep_services.engines.tvm.schedules.products import rule_schedule
from lockstep_services.engines.tvm.stock import with_a_kernel
from lockstep_services.engines.tvm.targets import Target


def fused(module: Any, target: Target) -> Any:
    """Returns the module with one function for each of TVM's fused operators, in which the weights are marked."""
    steps = [
        relax.transform.DecomposeOpsForInference(),
        relax.transform.CanonicalizeBindings(),
        *relax.pipeline.library_dispatch_passes(target.tvm_target),
        *relax.pipeline.legalize_passes(target.tvm_target),
        relax.transform.AttachAttrLayoutFreeBuffers(),
    ]
    with target.tvm_target:
        return tvm.transform.Sequential(steps)(module)


def _executable(module: Any, functions: Mapping[Any, Any], target: Target) -> Any:
    module = module.clone()
    for name, function in functions.items():
        module[name] = function
    # A schedule that changes the layout of its weights has that done now, once.
    packing = [relax.transform.SplitLayoutRewritePreproc(), relax.transform.FoldConstant()]
    module = tvm.transform.Sequential([*packing, relax.transform.DeadCodeElimination()])(module)
    return tvm.compile(with_a_kernel(module), target.tvm_target)


def compile_scheduled(module: Any, tuned: Mapping[Any, Any], library: Path, target: Target) -> dict[str, str]:
    """Compiles a fused module, whose functions are scheduled by rule unless `tuned` has them.

    It returns why any function had to do without its schedule, by name.
    """
    functions = {
        name: tuned[name] if name in tuned else rule_schedule(function, target.cpu).mod["main"]
        for name, function in schedulable(module).items()
    }
    failures = {}
    try:
        executable = _executable(module, functions, target)
    except Exception:
        for name, function in functions.items():
            try:
                tirx.build(function.with_attr("global_symbol", "alone"), target.tvm_target)
            except Exception as error:
                failures[name.name_hint] = last_line(error)
        if not failures:
            raise
        executable = _executable(module, {x: y for x, y in functions.items() if x.name_hint not in failures}, target)
    executable.export_library(str(library), fcompile=target.link)
    return failures
