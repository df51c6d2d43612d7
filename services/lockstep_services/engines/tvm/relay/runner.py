"""Runs a model that Relay has built on the graph executor."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm.contrib import graph_executor

from lockstep_services.engine_api import Array, Build, Job, Operator, Runner, Unsupported
from lockstep_services.engines.tvm.relay.compiler import LIBRARY, Compiler

# These need Lockstep's own code for today's TVM.
_OTHER_OPTIONS = ("target", "accelerator", "tracker", "proxy", "server")


class _GraphRunner(Runner):
    def __init__(self, job: Job) -> None:
        compiler = Compiler(job)
        self._folder, cached = compiler.build()
        self._saved = json.loads((self._folder / "library.json").read_text(encoding="utf-8"))
        options: dict[str, bool | int | str] = {**job.options, "stock": job.flag("stock"), "pipeline": "relay"}
        self.build = Build(options | {"mcpu": compiler.mcpu}, cached, notes=self._saved["notes"])
        self._library = tvm.runtime.load_module(str(self._folder / LIBRARY))
        self._executor = graph_executor.GraphModule(self._library["default"](tvm.cpu()))
        self._run = self._executor.module["run"]

    def load(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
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
        shutil.copyfile(self._folder / LIBRARY, folder / LIBRARY)
        return {"library": LIBRARY, "outputs": self._saved["outputs"], "executor": "graph"}


def prepare(job: Job) -> Runner:
    if job.format != "onnx" or job.device != "cpu":
        raise Unsupported("a TVM with Relay is given only ONNX models here, and only on the CPU")
    if other := next((name for name in _OTHER_OPTIONS if name in job.options), None):
        raise Unsupported(f"the option {other} needs a TVM without Relay")
    return _GraphRunner(job)
