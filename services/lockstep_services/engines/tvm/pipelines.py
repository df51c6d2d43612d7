"""Compiles with a Relax pipeline of the user's, or with one that TVM registers."""

import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from lockstep_services.engine_api import Job
from lockstep_services.engines.tvm.stock import with_a_kernel
from lockstep_services.engines.tvm.targets import Target


def _named(job: Job) -> Any:
    name = job.options["pipeline"]
    if not (file := job.files.get("pipeline")):
        if name not in relax.pipeline.PIPELINE_MAP:
            known = ", ".join(relax.pipeline.PIPELINE_MAP)
            raise ValueError(f"TVM registers no pipeline {name!r}, only {known}. Give your own as FILE.py:FUNCTION")
        return relax.pipeline.PIPELINE_MAP[name]
    name = name.rpartition(":")[2]
    sys.path.insert(0, str(file.parent))
    defined = runpy.run_path(str(file))
    if not callable(defined.get(name)):
        raise ValueError(f"{file.name} has no function {name!r}")
    return defined[name]


def _applied(pipeline: Any, module: Any, target: Any) -> Any:
    """Takes a pass, a function that returns one, or a function that transforms the module itself."""
    if not isinstance(pipeline, tvm.transform.Pass):
        parameters = inspect.signature(pipeline).parameters
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        required = [name for name, one in parameters.items() if one.default is one.empty and one.kind in kinds]
        if "total_trials" in required:
            raise ValueError("that pipeline tunes: give trials=N or database=DIR in its place")
        if len(others := [name for name in required if name != "target"]) > 1:
            raise ValueError(f"a pipeline is given only the module and `target`, but this takes {', '.join(others)}")
        by_name = {"target": target} if "target" in parameters and "target" not in required else {}
        pipeline = pipeline(*(target if name == "target" else module for name in required), **by_name)
    result = pipeline(module) if isinstance(pipeline, tvm.transform.Pass) else pipeline
    if not isinstance(result, tvm.IRModule):
        raise ValueError(f"a pipeline must return a pass or an IRModule, not {type(result).__name__}")
    return result


def compile_with_pipeline(job: Job, module: Any, library: Path, target: Target) -> None:
    with target.tvm_target:
        module = _applied(_named(job), module, target.tvm_target)
        # A pipeline may go all the way to the virtual machine's calls, or leave the rest to TVM.
        is_lowered = "vm.builtin" in module["main"].script()
        if target.accelerator not in ("cuda", "metal"):
            module = with_a_kernel(module)
        executable = tvm.compile(module, target.tvm_target, relax_pipeline=None if is_lowered else "default")
    executable.export_library(str(library), fcompile=target.link)
