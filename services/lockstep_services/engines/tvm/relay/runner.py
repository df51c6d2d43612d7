"""Runs a model that Relay has built on the graph executor."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm.contrib import graph_executor

from lockstep_services.engine_api import Array, Build, Job, Operator, Runner, Unsupported, refusing
from lockstep_services.engines.tvm.devices import size_thread_pool
from lockstep_services.engines.tvm.instruction_sets import check_needs, needs_of, recorded_needs
from lockstep_services.engines.tvm.library import given_library
from lockstep_services.engines.tvm.relay.compiler import LIBRARY, Compiler

# These need Lockstep's own code for today's TVM.
_OTHER_OPTIONS = ("pipeline", "target", "accelerator", "tracker", "proxy", "server")


class _GraphRunner(Runner):
    def __init__(self, job: Job) -> None:
        compiler = Compiler(job)
        if job.format == "onnx":
            folder, cached = compiler.build()
            self._path = folder / LIBRARY
            self._saved = json.loads((folder / "library.json").read_text(encoding="utf-8"))
            self._needs = needs_of(tvm.target.Target({"kind": "llvm", "mcpu": compiler.mcpu}), is_for_host=True)
        else:
            check_needs(job)
            self._needs = recorded_needs(job)
            self._path, library = given_library(job)
            cached = False
            self._saved = {"outputs": library.outputs, "notes": library.notes}
            self._saved["own_names"] = dict(
                zip(library.inputs, json.loads(job.settings.get("own_inputs", "[]")), strict=False)
            )
        options: dict[str, bool | int | str] = {**job.options, "stock": job.flag("stock"), "pipeline": "relay"}
        self.build = Build(options | {"mcpu": compiler.mcpu}, cached, notes=self._saved["notes"])
        with contextlib.nullcontext() if job.format == "onnx" else refusing("this TVM cannot load the library"):
            self._library = tvm.runtime.load_module(str(self._path))
            self._executor = graph_executor.GraphModule(self._library["default"](tvm.cpu()))
        self.build.threads = size_thread_pool(job.threads, tvm.get_global_func)
        self._run = self._executor.module["run"]

    def load(self, inputs: Mapping[str, Array]) -> None:
        for given, array in inputs.items():
            name = self._saved.get("own_names", {}).get(given, given)
            # Relay drops an input that nothing reads.
            if self._executor.get_input_index(name) >= 0:
                self._executor.set_input(name, array)

    def run(self) -> None:
        self._run()

    def outputs(self) -> dict[str, Array]:
        return {name: self._executor.get_output(index).numpy() for index, name in enumerate(self._saved["outputs"])}

    def profile(self, runs: int) -> list[Operator]:
        """Needs a build with USE_PROFILER."""
        from tvm.contrib.debugger import debug_executor

        debugger = debug_executor.create(self._library["get_graph_json"](), self._library, tvm.cpu())
        for name in debugger.debug_datum.get_graph_nodes():
            if name["op"] == "param":
                debugger.set_input(name["name"], self._executor.get_input(name["name"]))
        calls = json.loads(debugger.profile().json())["calls"]
        names = [call["Name"]["string"].removeprefix("tvmgen_default_") for call in calls]
        times = [call["Duration (us)"]["microseconds"] / 1000 for call in calls]
        return [
            Operator(x, x.removeprefix("fused_").rstrip("_0123456789"), ms) for x, ms in zip(names, times, strict=True)
        ] * runs

    def export(self, folder: Path) -> dict[str, object]:
        shutil.copyfile(self._path, folder / LIBRARY)
        names = {"outputs": self._saved["outputs"], "own_names": self._saved.get("own_names", {})}
        return {"library": LIBRARY, "executor": "graph", "cpu": self._needs, **names}


def prepare(job: Job) -> Runner:
    if job.device != "cpu":
        raise Unsupported("a TVM with Relay runs only on the CPU here")
    if other := next((name for name in _OTHER_OPTIONS if name in job.options), None):
        raise Unsupported(f"the option {other} needs a TVM without Relay")
    return _GraphRunner(job)
