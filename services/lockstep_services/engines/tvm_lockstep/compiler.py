"""Compiles what TVM's importer gives into a library of Lockstep's own kernels."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx, topi

from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm.schedules.loops import plain_schedule, schedulable
from lockstep_services.engines.tvm.stock import with_a_kernel
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm_lockstep.assembly import Assembly
from lockstep_services.engines.tvm_lockstep.compat import empty_block, operator_name, tensor_type
from lockstep_services.engines.tvm_lockstep.frontend import layer_rules  # noqa: F401 - Importing it registers the rules.
from lockstep_services.engines.tvm_lockstep.frontend.assumptions import CHECK, Undecided
from lockstep_services.engines.tvm_lockstep.frontend.known_shapes import with_known_shapes
from lockstep_services.engines.tvm_lockstep.frontend.layers import Layers
from lockstep_services.engines.tvm_lockstep.frontend.reader import Quantization, Reader
from lockstep_services.engines.tvm_lockstep.frontend.rules import RULES
from lockstep_services.engines.tvm_lockstep.graph.builder import Graph
from lockstep_services.engines.tvm_lockstep.index_checks import with_checked_indices
from lockstep_services.engines.tvm_lockstep.linking.objects import KernelFailure
from lockstep_services.engines.tvm_lockstep.linking.program import Program
from lockstep_services.engines.tvm_lockstep.packed import FINISHED, sized_inputs
from lockstep_services.engines.tvm_lockstep.planner import plan
from lockstep_services.engines.tvm_lockstep.tasks import ChooseTile, Task
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_PIPELINE = "lockstep"
_SLOW_IN_TVM = ("matmul", "nn.conv", "nn.attention", "nn.max_pool", "nn.avg_pool", "nn.softmax")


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


def _read(
    module: Any, cpu: Cpu, choose: ChooseTile, avoided: Collection[int] = (), *, in_bfloat: bool = False
) -> Reader | None:
    """Returns None for a function with branches."""
    blocks = module["main"].body.blocks
    if len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return None
    return Reader(module, Layers(Graph(), cpu, choose, in_bfloat), RULES, avoided)


def _simplified(module: Any) -> Any:
    passes = relax.transform
    for step in (with_known_shapes, passes.DecomposeOpsForInference(), passes.CanonicalizeBindings()):
        module = step(module)
    return passes.DeadCodeElimination()(module)


def tasks_of(module: Any, cpu: Cpu) -> Counter[Task]:
    """Returns a module's tasks, with the number of times that each occurs."""
    tasks: Counter[Task] = Counter()

    def count(task: Task) -> Tile:
        tasks[task] += 1
        return task.tiles(cpu)[0]

    _read(_simplified(module), cpu, count)
    return tasks


def _logical_not(builder: Any, call: Any) -> Any:
    """Flips the bit, since TVM would turn the negation of a comparison into the opposite one, which NaN also fails."""
    return builder.call_te(lambda x: topi.bitwise_xor(x.astype("int8"), 1).astype("bool"), call.args[0])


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
            passes.LegalizeOps({"relax.logical_not": _logical_not}),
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


def _executable(module: Any, target: Target, outcome: Outcome) -> Any:
    def compiled(functions: Mapping[Any, Any]) -> Any:
        changed = with_a_kernel(module)
        for name, function in functions.items():
            changed[name] = function
        return _compiled(changed, target)

    functions = {name: plain_schedule(one, target.cpu).mod["main"] for name, one in schedulable(module).items()}
    with contextlib.suppress(Exception):
        return compiled(functions)
    for name in list(functions):
        if error := _failure(functions[name], target):
            outcome.failures.append((name.name_hint, last_line(error)))
            del functions[name]
    return compiled(functions)


def _with_checked_sizes(module: Any) -> Any:
    """Calls the check before all else. Nothing reads its result, so no later pass may remove what is unused."""
    main = module["main"]
    others = {name: one for name, one in module.functions_items() if name.name_hint not in ("main", CHECK)}
    builder = relax.BlockBuilder(tvm.IRModule(others))
    check = builder.add_func(module[CHECK], CHECK)
    with builder.function("main", list(main.params)):
        builder.emit(relax.call_tir(check, sized_inputs(main.params), tensor_type((), "int32")))
        with builder.dataflow():
            for binding in (binding for block in main.body.blocks for binding in block.bindings):
                builder.emit_normalized(binding)
        builder.emit_func_output(main.body.body)
    return builder.get()


def _require_kernels(module: Any) -> None:
    """TVM's own loops over symbolic sizes have no schedule, so padding to fixed ones would be faster."""
    for call in (binding.value for block in module["main"].body.blocks for binding in block.bindings):
        if (name := operator_name(call)).startswith(_SLOW_IN_TVM):
            raise Undecided(f"{name} has no kernel for these sizes")


def _link(module: Any, reader: Reader | None, library: Path, target: Target, outcome: Outcome) -> None:
    """Raises KernelFailure if one of Lockstep's kernels does not compile."""
    cpu = target.cpu
    program = Program(sized_inputs(module["main"].params), cpu)
    module = Assembly(module, plan(reader.output, cpu), program).module if reader else module
    if program.sized_inputs:
        _require_kernels(module)
    with tempfile.TemporaryDirectory() as folder:
        with program.writing_objects(Path(folder)):
            fused = _fused(with_checked_indices(module, cpu), cpu)
            executable = _executable(_with_checked_sizes(fused) if program.sized_inputs else fused, target, outcome)
        executable.export_library(str(library), fcompile=target.link, addons=sorted(map(str, Path(folder).glob("*.o"))))


def compile_kernels(
    module: Any, library: Path, target: Target, tiles: Mapping[str, Tile], *, in_bfloat: bool = False
) -> Outcome:
    """`tiles` overrides the rules' choice, by task name. The operators of a kernel that fails are left to TVM."""
    module, cpu, failures, avoided = _simplified(module), target.cpu, list[tuple[str, str]](), set[int]()
    while True:
        reader = _read(
            module, cpu, lambda task: tiles.get(task.name) or task.tiles(cpu)[0], avoided, in_bfloat=in_bfloat
        )
        if not reader and sized_inputs(module["main"].params):
            raise Undecided("it has a branch")
        outcome = Outcome(reader.quantization if reader else Quantization(), [*failures])
        try:
            _link(module, reader, library, target, outcome)
        except KernelFailure as failure:
            if not reader or not (more := set(map(reader.binding_number, failure.nodes)) - avoided):
                raise
            avoided |= more
            failures += failure.causes
            continue
        return outcome
