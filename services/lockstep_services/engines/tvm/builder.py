"""Builds a job's library in the cache. It tunes, compiles, and chooses between the tuned and the untuned library."""

import contextlib
import functools
import hashlib
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep_services.engine_api import Job, load_with_shapes
from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.cpu import Tile
from lockstep_services.engines.tvm.cuda import SOURCE_NOTE, compiles_kernels, without_fast_math
from lockstep_services.engines.tvm.devices import DeviceSession, RpcAddress
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm.tuning.budget import Budget
from lockstep_services.engines.tvm.virtual_machine import open_vm

if TYPE_CHECKING:
    import onnx

_COMPARISON_ROUNDS = 9
_COMPARISON_TURN_MS = 30.0


@dataclass
class Library:
    """Describes a compiled library in the cache."""

    folder: str
    # TVM renames tensors, so they are matched by position.
    inputs: list[str]
    outputs: list[str]
    # This names whose schedules it has, if they are not TVM's own.
    schedules: str = ""
    notes: list[str] = field(default_factory=list)
    has_integer_kernels: bool = False
    fallbacks: list[str] = field(default_factory=list)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _read(folder: Path) -> Library:
    return Library(**json.loads((folder / "library.json").read_text()))


def _write(library: Library, folder: Path) -> None:
    (folder / "library.json").write_text(json.dumps(asdict(library)))


class Builder:
    """Builds one job's library.

    It imports the compiler late, since that is slow and a cached library does not need it.
    """

    def __init__(self, job: Job, target: Target, address: RpcAddress | None) -> None:
        self._job, self._target, self._address = job, target, address
        self._can_run = target.name == "host" or address is not None
        self._keeps_source = target.accelerator == "cuda" and not compiles_kernels()

    def path(self, library: Library) -> Path:
        return self._job.cache / library.folder / self._target.library

    def open_device(self) -> DeviceSession:
        return DeviceSession(self._address, self._target.accelerator, self._job.threads)

    def build(self) -> tuple[Library, bool]:
        """Returns the library, and whether it was in the cache."""
        job = self._job
        if not job.records and not Budget.of(job).total(1):
            return self._compiled({})
        if (job.cache / self._plan_name()).exists():
            return _read(job.cache / self._plan_name()), True
        library = self._tuned()
        # The name is computed again, so that it covers the records that tuning has added.
        job.cached(self._plan_name(), functools.partial(_write, library))
        return library, False

    def _plan_name(self) -> str:
        return f"plan-{_digest((self._variant(), self._job.records))}"

    def _variant(self) -> tuple[str, str, bool]:
        """Returns what variables and tools decide about the library. The options already name the cache's folder."""
        return self._target.name, self._target.library, self._keeps_source

    @functools.cached_property
    def _model(self) -> "onnx.ModelProto":

        return load_with_shapes(self._job)

    @functools.cached_property
    def _module(self) -> Any:
        from lockstep_services.engines.tvm.compiler import import_model

        self._job.progress("importing")
        return import_model(self._model)

    def _compiled(self, tiles: Mapping[str, Tile]) -> tuple[Library, bool]:
        name = f"library-{_digest((self._variant(), sorted(tiles.items())))}"
        folder, cached = self._job.cached(name, lambda folder: _write(self._compile(name, folder, tiles), folder))
        return _read(folder), cached

    def _compile(self, name: str, folder: Path, tiles: Mapping[str, Tile]) -> Library:
        from lockstep_services.engines.tvm.compiler import compile_stock, compile_with_schedules

        graph, module, target = self._model.graph, self._module, self._target
        library = Library(name, [value.name for value in graph.input], [value.name for value in graph.output])
        self._job.progress("compiling")
        if not self._job.flag("stock") and not target.accelerator:
            try:
                outcome = compile_with_schedules(module, folder / target.library, target, tiles)
                made = outcome.quantization
                library.notes += [f"{name} runs without a schedule: {cause[:200]}" for name, cause in outcome.failures]
                library.fallbacks += ["some of its schedules"] if outcome.failures else []
                library.schedules, library.has_integer_kernels = "lockstep", made.integer_products > 0
                if made.integer_products and made.float_products:
                    count = f"{made.float_products} of {made.float_products + made.integer_products}"
                    library.notes.append(f"{count} quantized products have no integer kernel, and run in float")
                return library
            except Exception as error:
                cause = last_line(error)[:200]
                library.notes.append(f"ran without fusion and schedules, which failed on this model: {cause}")
                library.fallbacks.append("fusion and schedules")
        if self._keeps_source:
            library.notes.append(SOURCE_NOTE)
        is_precise = target.accelerator == "cuda" and not self._job.flag("stock")
        with without_fast_math() if is_precise else contextlib.nullcontext():
            compile_stock(module, folder / target.library, target)
        return library

    def _tuned(self) -> Library:
        from lockstep_services.engines.tvm.compiler import tasks_of
        from lockstep_services.engines.tvm.tuning.session import Tuning

        untuned, _ = self._compiled({})
        if not untuned.schedules:
            return untuned
        tasks = tasks_of(self._module, self._target.cpu)
        tuning = Tuning(self._job, tasks, self._target, self._address)
        if self._can_run:
            tuning.run()
        tiles = tuning.best_tiles()
        note = f"tuning records cover {tuning.covered} of {len(tasks)} tasks, and improve {len(tiles)}"
        tuned, _ = self._compiled(tiles)
        if tiles and tuned.schedules and self._can_run:
            ratio = self._tuned_time_ratio(tuned, untuned)
            note += f"; with them the model took {ratio:.2f} times as long"
            if ratio > 1:
                note += ", so it runs untuned"
                tuned = untuned
        chosen = tuned if tuned.schedules else untuned
        chosen.schedules = "lockstep" if chosen.folder == untuned.folder else "lockstep, tuned"
        chosen.notes.append(note)
        return chosen

    def _tuned_time_ratio(self, tuned: Library, untuned: Library) -> float:
        """Returns the tuned model's time divided by the untuned model's.

        A kernel that wins alone, with warm caches and no epilogue, can still lose inside the model.
        """
        self._job.progress("timing the tuned model against the untuned")
        session = self.open_device()
        vms = [open_vm(self.path(library), session) for library in (tuned, untuned)]
        for vm in vms:
            vm.load([self._job.inputs[name] for name in tuned.inputs])
        samples = max(round(_COMPARISON_TURN_MS / min(vms[1].time(2, 1))), 1)
        ratios = []
        for turn in range(_COMPARISON_ROUNDS):
            order = vms if turn % 2 else vms[::-1]
            times = {vm: statistics.median(vm.time(samples + 1, 1)[1:]) for vm in order}
            ratios.append(times[vms[0]] / times[vms[1]])
        return statistics.median(ratios)
