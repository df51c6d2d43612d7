"""Builds a library of TVM's own operators: with scheduled loops, as TVM does alone, or by the user's pipeline."""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep_services.engine_api import Job, Runner, Unsupported, refusing
from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.budget import Budget
from lockstep_services.engines.tvm.building import Builder
from lockstep_services.engines.tvm.cuda import SOURCE_NOTE, without_fast_math
from lockstep_services.engines.tvm.library import Library
from lockstep_services.engines.tvm.relax_runner import LibraryRunner
from lockstep_services.engines.tvm.virtual_machine import open_vm


class RelaxBuilder(Builder):
    def untuned(self) -> tuple[Library, bool]:
        if "pipeline" in self.job.options or self.job.flag("stock") or self.target.accelerator:
            return self.cached("", self._compile_unscheduled)
        return self.cached("", self._compile_by_rules)

    def tuned(self) -> Library:
        from lockstep_services.engines.tvm.meta_schedule.database import Database
        from lockstep_services.engines.tvm.meta_schedule.search import tune

        with refusing("TVM cannot fuse the model's operators"):
            module = self._fused
        database = Database(self.job, module, self.target)
        stored = len(self.job.records)
        if self.can_run:
            tune(self.job, database, self.target, self.address)
        # A remote device gives no times for single kernels.
        if len(self.job.records) > stored and database.best_functions() and not self.address:
            self._confirm(database)
        functions = database.best_functions()
        library = self._with_schedules(functions)
        covered = sum(bool(task.trials) for task in database.tasks)
        library.notes.append(
            f"the database covers {covered} of {len(database.tasks)} tasks, and its trials' schedules run "
            f"{len(functions)} of them; the others are scheduled by rule"
        )
        library.notes += database.notes
        return library

    def _with_schedules(self, functions: Mapping[Any, Any]) -> Library:
        return self.cached(self.job.records, functools.partial(self._compile_scheduled, functions))[0]

    def _confirm(self, database: Any) -> None:
        from lockstep_services.engines.tvm.meta_schedule.confirming import drop_losers

        libraries = self._with_schedules(database.best_functions()), self.untuned()[0]
        self.job.progress("timing the tuned kernels inside the model")
        session = self.open_device()
        vms = [open_vm(self.path(library), session) for library in libraries]
        for vm in vms:
            vm.load([self.job.inputs[name] for name in libraries[0].inputs])
        drop_losers(database, vms)

    @functools.cached_property
    def _fused(self) -> Any:
        from lockstep_services.engines.tvm.scheduled import fused

        return fused(self.module, self.target)

    def _compile_unscheduled(self, path: Path, library: Library) -> None:
        from lockstep_services.engines.tvm.pipelines import compile_with_pipeline
        from lockstep_services.engines.tvm.stock import compile_stock

        job, target = self.job, self.target
        if self.keeps_source:
            library.notes.append(SOURCE_NOTE)
        is_precise = target.accelerator == "cuda" and not job.flag("stock")
        with without_fast_math() if is_precise else contextlib.nullcontext():
            if "pipeline" in job.options:
                compile_with_pipeline(job, self.module, path, target)
            else:
                compile_stock(self.module, path, target)

    def _compile_by_rules(self, path: Path, library: Library) -> None:
        from lockstep_services.engines.tvm.stock import compile_stock

        module = self.module
        try:
            self._compile_scheduled({}, path, library)
        except Exception as error:
            library.notes.append(
                f"ran without fusion and schedules, which failed on this model: {last_line(error)[:200]}"
            )
            library.fallbacks.append("fusion and schedules")
            compile_stock(module, path, self.target)

    def _compile_scheduled(self, tuned: Mapping[Any, Any], path: Path, library: Library) -> None:
        from lockstep_services.engines.tvm.scheduled import compile_scheduled

        failures = compile_scheduled(self._fused, tuned, path, self.target)
        library.notes += [f"{name} runs without a schedule: {cause[:200]}" for name, cause in failures.items()]
        library.fallbacks += ["some of its schedules"] if failures else []
        library.schedules = "MetaSchedule" if tuned else "rules"


def prepare(job: Job) -> Runner:
    if "quantize" in job.options:
        raise Unsupported("this TVM has no relay.quantize: use `lockstep compress --quantize`")
    if any("config" in json.loads(line) for line in job.records[-1:]) and not Budget.of(job).total(1):
        raise Unsupported("the records are an AutoTVM log, and this TVM has no Relay to apply it")
    return LibraryRunner(job, RelaxBuilder)
