"""Compiles what TVM's importer gives into a library of Lockstep's own kernels."""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm.schedules.loops import plain_schedule, schedulable
from lockstep_services.engines.tvm.stock import with_a_kernel
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm_lockstep.assembly import Assembly, KernelFailure
from lockstep_services.engines.tvm_lockstep.compat import empty_block
from lockstep_services.engines.tvm_lockstep.frontend import layer_rules  # noqa: F401 - Importing it registers the rules.
from lockstep_services.engines.tvm_lockstep.frontend.layers import Layers
from lockstep_services.engines.tvm_lockstep.frontend.reader import Quantization, Reader
from lockstep_services.engines.tvm_lockstep.frontend.rules import RULES
from lockstep_services.engines.tvm_lockstep.graph.builder import Graph
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.index_checks import with_checked_indices
from lockstep_services.engines.tvm_lockstep.kernels.code import FINISHED
from lockstep_services.engines.tvm_lockstep.planner import plan
from lockstep_services.engines.tvm_lockstep.tasks import ChooseTile, Task
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_PIPELINE = "lockstep"


@dataclass
class Outcome:
    quantization: Quantization = field(default_factory=Quantization)
    # Each function that failed to compile has its name and the cause here. Only it runs in TVM's own way.
    failures: list[tuple[str, str]] = field(default_factory=list)


def _pipeline() -> tuple[Any, ...]:
    """Spares finished kernels TVM's lowering and simplifying, which would take most of the compile time."""
    usual, *final = tirx.get_tir_pipeline("default")
    short = tvm.transform.Sequential([tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()])

    def lower(module: Any, _: Any) -> Any:
        functions = dict(module.functions_items())
        finished = {name: functions.pop(name) for name in list(functions) if FINISHED in functions[name].attrs}
        result = usual(tvm.IRModule(functions, attrs=module.attrs))
        result.update(short(tvm.IRModule(finished, attrs=module.attrs)))
        return result

    return tvm.transform.module_pass(lower, opt_level=0), *final


tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def _read(module: Any, cpu: Cpu, choose: ChooseTile, avoided: Collection[int] = ()) -> Reader | None:
    """Returns None for a function with branches."""
    blocks = module["main"].body.blocks
    if len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return None
    return Reader(module, Layers(Graph(), cpu, choose), RULES, avoided)


def _simplified(module: Any) -> Any:
    passes = relax.transform
    return passes.DeadCodeElimination()(passes.CanonicalizeBindings()(passes.DecomposeOpsForInference()(module)))


def tasks_of(module: Any, cpu: Cpu) -> Counter[Task]:
    """Returns a module's tasks, with the number of times that each occurs."""
    tasks: Counter[Task] = Counter()

    def count(task: Task) -> Tile:
        tasks[task] += 1
        return task.tiles(cpu)[0]

    _read(_simplified(module), cpu, count)
    return tasks


def _fused(module: Any, cpu: Cpu) -> Any:
    """Lets TVM lower and fuse the operators that are left."""
    passes = relax.transform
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
    return module


def _compiled(module: Any, target: Target) -> Any:
    # TVM's search for reshapes fails on a function without blocks, so each kernel has a stand-in until that is done.
    kernels = {name.name_hint: one for name, one in module.functions_items() if one.attrs and FINISHED in one.attrs}
    for name, kernel in kernels.items():
        module[module.get_global_var(name)] = kernel.with_body(empty_block())
    with target.tvm_target:
        module = relax.get_pipeline("default")(module)
    for name, function in module.functions_items():
        if name.name_hint in kernels:
            module[name] = function.with_body(kernels[name.name_hint].body)
    return relax.build(module, target.tvm_target, relax_pipeline=None, tir_pipeline=_PIPELINE)


def _failure(function: Any, target: Target) -> Exception | None:
    try:
        tirx.build(function.with_attr("global_symbol", "alone"), target.tvm_target, _PIPELINE)
    except Exception as error:
        return error
    return None


def _executable(module: Any, nodes: Mapping[str, list[Node]], target: Target, outcome: Outcome) -> Any:
    """Raises KernelFailure if one of Lockstep's kernels does not compile."""

    def compiled(functions: Mapping[Any, Any]) -> Any:
        changed = with_a_kernel(module)
        for name, function in functions.items():
            changed[name] = function
        return _compiled(changed, target)

    functions = {name: plain_schedule(one, target.cpu).mod["main"] for name, one in schedulable(module).items()}
    with contextlib.suppress(Exception):
        return compiled(functions)
    for name, function in module.functions_items():
        if name.name_hint in nodes and (error := _failure(function, target)):
            raise KernelFailure(name.name_hint, nodes[name.name_hint], error)
    for name in list(functions):
        if error := _failure(functions[name], target):
            outcome.failures.append((name.name_hint, last_line(error)))
            del functions[name]
    return compiled(functions)


def compile_kernels(module: Any, library: Path, target: Target, tiles: Mapping[str, Tile]) -> Outcome:
    """`tiles` overrides the rules' choice, by task name. The operators of a kernel that fails are left to TVM."""
    module, cpu, outcome, avoided = _simplified(module), target.cpu, Outcome(), set[int]()
    while True:
        reader = _read(module, cpu, lambda task: tiles.get(task.name) or task.tiles(cpu)[0], avoided)
        try:
            assembly = reader and Assembly(module, plan(reader.output, cpu), cpu)
            fused = _fused(with_checked_indices(assembly.module if assembly else module, cpu), cpu)
            executable = _executable(fused, assembly.nodes if assembly else {}, target, outcome)
        except KernelFailure as failure:
            if not reader or not (more := set(map(reader.binding_number, failure.nodes)) - avoided):
                raise
            avoided |= more
            outcome.failures.append((failure.name, last_line(failure)))
            continue
        executable.export_library(str(library), fcompile=target.link)
        outcome.quantization = reader.quantization if reader else outcome.quantization
        return outcome
