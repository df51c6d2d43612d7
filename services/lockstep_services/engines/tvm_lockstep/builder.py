"""Builds a library of Lockstep's own kernels, and chooses between the tuned and the untuned one."""

import functools
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from lockstep_common.padding import Shapes, shapes_of
from lockstep_services.engine_api.adapter import Unsupported, last_line
from lockstep_services.engines.tvm.building import Builder
from lockstep_services.engines.tvm.importing import import_model
from lockstep_services.engines.tvm.library import Library
from lockstep_services.engines.tvm.stock import compile_stock
from lockstep_services.engines.tvm.virtual_machine import open_vm
from lockstep_services.engines.tvm_lockstep.compiler import compile_kernels, tasks_of
from lockstep_services.engines.tvm_lockstep.frontend.importing import import_onnx
from lockstep_services.engines.tvm_lockstep.frontend.input_sizes import (
    dimension_names,
    has_equal_dimensions,
    input_sizes,
)
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_COMPARISON_ROUNDS = 9
_COMPARISON_TURN_MS = 30.0


class KernelBuilder(Builder):
    # With this, dimensions that are equal in all requests share a symbol, whatever their names.
    _ignores_names = False

    def build(self) -> tuple[Library, bool]:
        try:
            return super().build()
        except Unsupported:
            if self._ignores_names or not self._keeps_sizes or not has_equal_dimensions(self._requests, self._names):
                raise
        again = KernelBuilder(self.job, self.target, self.address)
        again._ignores_names = True
        return again.build()

    def untuned(self) -> tuple[Library, bool]:
        return self._with_tiles({})

    def tuned(self) -> Library:
        from lockstep_services.engines.tvm_lockstep.tuning.session import Tuning

        untuned, _ = self.untuned()
        if not untuned.schedules:
            return untuned
        tasks = tasks_of(self.module, self.target.cpu)
        tuning = Tuning(self.job, tasks, self.target, self.address)
        if self.can_run:
            tuning.run()
        tiles = tuning.best_tiles()
        note = f"tuning records cover {tuning.covered} of {len(tasks)} tasks, and improve {len(tiles)}"
        tuned, _ = self._with_tiles(tiles)
        if tiles and tuned.schedules and self.can_run:
            ratio = self._tuned_time_ratio(tuned, untuned)
            note += f"; with them the model took {ratio:.2f} times as long"
            if ratio > 1:
                note += ", so it runs untuned"
                tuned = untuned
        chosen = tuned if tuned.schedules else untuned
        chosen.schedules = "lockstep" if chosen.folder == untuned.folder else "lockstep, tuned"
        chosen.notes.append(note)
        return chosen

    def _import(self, model: onnx.ModelProto) -> Any:
        def imported(one: onnx.ModelProto) -> Any:
            if not self._keeps_sizes:
                return import_onnx(one, self.target.cpu)
            return import_onnx(
                one, self.target.cpu, input_sizes(self._requests, {} if self._ignores_names else self._names)
            )

        return import_model(model, imported)

    @functools.cached_property
    def _names(self) -> dict[str, list[str]]:
        # The model that is imported has been given fixed sizes, which took away the names of its dimensions.
        return dimension_names(onnx.load(self.job.model, "protobuf", load_external_data=False))

    @property
    def _requests(self) -> list[Shapes]:
        return [*{repr(shapes): shapes for shapes in map(shapes_of, self.job.requests)}.values()]

    @property
    def _keeps_sizes(self) -> bool:
        return any(self.job.free_axes.values()) and not self.address

    def _with_tiles(self, tiles: Mapping[str, Tile]) -> tuple[Library, bool]:
        return self.cached(sorted(tiles.items()), functools.partial(self._compile, tiles))

    def _compile(self, tiles: Mapping[str, Tile], path: Path, library: Library) -> None:
        in_bfloat = self.job.options.get("precision") == "bf16"
        if in_bfloat and not self.target.cpu.has_bfloat_products:
            raise Unsupported("it computes in bfloat16 only on a CPU with AVX-512 BF16")
        module, library.free_sizes, library.precision = self.module, self._keeps_sizes, "bf16" * in_bfloat
        try:
            outcome = compile_kernels(module, path, self.target, tiles, in_bfloat=in_bfloat)
        except Exception as error:
            if library.free_sizes:
                raise Unsupported(f"it cannot keep the sizes symbolic: {last_line(error)[:200]}") from error
            if in_bfloat:
                # TVM's own operators would run in float32, and be reported as bfloat16.
                raise Unsupported(f"its kernels for bfloat16 failed on this model: {last_line(error)[:200]}") from error
            library.notes.append(
                f"ran without Lockstep's kernels, which failed on this model: {last_line(error)[:200]}"
            )
            library.fallbacks.append("fusion and schedules")
            compile_stock(module, path, self.target)
            return
        if library.free_sizes and outcome.failures:
            raise Unsupported(
                f"it cannot keep the sizes symbolic in {outcome.failures[0][0]}: {outcome.failures[0][1]}"
            )
        if in_bfloat and outcome.failures:
            raise Unsupported(f"its kernel {outcome.failures[0][0]} failed in bfloat16: {outcome.failures[0][1]}")
        made = outcome.quantization
        library.notes += [f"{name} runs without a schedule: {cause[:200]}" for name, cause in outcome.failures]
        library.fallbacks += ["some of its schedules"] if outcome.failures else []
        library.schedules = "lockstep"
        library.has_integer_kernels = made.integer_products > 0
        if made.integer_products and made.float_products:
            count = f"{made.float_products} of {made.float_products + made.integer_products}"
            library.notes.append(f"{count} quantized products have no integer kernel, and run in float")

    def _tuned_time_ratio(self, tuned: Library, untuned: Library) -> float:
        """Returns the tuned model's time divided by the untuned model's.

        A kernel that wins alone, with warm caches and no epilogue, can still lose inside the model.
        """
        self.job.progress("timing the tuned model against the untuned")
        session = self.open_device()
        vms = [open_vm(self.path(library), session) for library in (tuned, untuned)]
        for vm in vms:
            vm.load([self.job.inputs[name] for name in tuned.inputs])
        samples = max(round(_COMPARISON_TURN_MS / min(vms[1].time(2, 1))), 1)
        ratios = []
        for turn in range(_COMPARISON_ROUNDS):
            order = vms if turn % 2 else vms[::-1]
            times = {vm: statistics.median(vm.time(samples + 1, 1)[1:]) for vm in order}
            ratios.append(times[vms[0]] / times[vms[1]])
        return statistics.median(ratios)
