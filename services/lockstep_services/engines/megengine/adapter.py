"""Imports a model into MegEngine or loads a dumped graph, and runs its fastest form that computes the same."""

import contextlib
import ctypes
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import megengine
import numpy as np
from megengine.core._imperative_rt import CompNode
from megengine.core.ops import custom
from megengine.core.tensor import megbrain_graph as G

from lockstep_services.engine_api import (
    Array,
    Build,
    Job,
    Operator,
    Runner,
    Unavailable,
    Unsupported,
    load_with_shapes,
    refusing,
)
from lockstep_services.engine_api.adapter import OptimiserError
from lockstep_services.engines.megengine.driver_jit import with_kernels_for_the_gpu
from lockstep_services.engines.megengine.executable import Executable, open_graph
from lockstep_services.engines.megengine.optimisations import FAST_PATH, OptimisationSelector
from lockstep_services.engines.megengine.signature import GRAPH_FILE, Signature, narrow_input

# The guards are float32, which cannot tell the last few values below 2**31 apart.
_INT32_LIMIT = 2.0**31 - 2.0**12


def _import(job: Job, folder: Path) -> None:
    # This is imported late, because it is slow to load and a cached graph does not need it.
    from lockstep_services.engines.megengine.importer import import_model

    job.progress("importing")
    with refusing("MegEngine cannot build the graph"):
        import_model(load_with_shapes(job), job.inputs, folder)


def _threads_of(device: str) -> int:
    """Reads a name such as multithread2:0 or multithread:default:2. A graph keeps the device that it was traced on."""
    if found := re.match(r"multithread(?::default:)?([0-9]+)", device):
        return int(found[1])
    return 0 if device.startswith("gpu") else 1


class _GraphRunner(Runner):
    """Runs a static graph with the optimisations that were selected for it."""

    def __init__(self, job: Job) -> None:
        self._job, self.build = job, Build({**job.options, "stock": job.flag("stock")})
        self.build.options.pop("tf32", None)
        self._outputs: slice | Sequence[str]
        if job.format == "onnx":
            folder, self.build.cached = job.cached("graph", lambda folder: _import(job, folder))
            self._file, self._signature = folder / GRAPH_FILE, Signature.read(folder)
            self._graph_inputs = [f"input{index}" for index in range(len(self._signature.inputs))]
            self._outputs, self.build.converter = slice(len(self._signature.outputs)), "Lockstep's ONNX importer"
        elif job.format == "export":
            self._open_export(job)
        else:
            self._open_dumped(job)
        count, self._given, self._loaded = len(self._signature.outputs), job.inputs, self._feeds(job.inputs)
        self._guards = Executable(self._file, slice(count, None)) if self._signature.guards else None
        selector = OptimisationSelector(job, self._file, self._outputs, self._loaded)
        is_as_exported = job.format == "export" and not job.options

        def choose() -> tuple[list[str], list[str], list[str]]:
            return selector.as_exported(_saved(job)["optimisations"]) if is_as_exported else selector.choose()

        choice, _ = job.cached("fast-path", lambda folder: _save(choose(), folder / "choice.json"))
        self._chosen, notes, self.build.fallbacks = json.loads((choice / "choice.json").read_text())
        self._embeds = job.flag("embed-input") or "dump-cpp-model" in job.options
        self.build.loads_slowly = self._embeds
        try:
            with refusing(f"MegEngine cannot apply {', '.join(self._chosen) or 'its plain graph'}"):
                self._executable = self._compiled_and_run()
        except Unsupported as refusal:
            if not self._embeds and selector.is_at_fault(self._chosen):
                raise OptimiserError(f"the graph runs without optimisations, but {refusal}") from refusal
            raise
        megengine._persistent_cache.flush()
        self.build.threads = _threads_of(self._executable.variables[0].comp_node.physical_name)
        self.build.options |= {name: name in self._chosen for name in FAST_PATH}
        self.build.notes += notes
        if job.flag("focused-nvprof"):
            self._run_under_nvprof()

    def _open_export(self, job: Job) -> None:
        saved = _saved(job)
        self._file = job.model.with_name(GRAPH_FILE)
        self._graph_inputs = saved["graph_inputs"]
        self._outputs = saved["picked"] or slice(len(saved["outputs"]))
        named = zip(json.loads(job.settings["outputs"]), saved["outputs"], strict=True)
        outputs = [(name, dtype, shape) for name, (_, dtype, shape) in named]
        self._signature = Signature(json.loads(job.settings["inputs"]), outputs, saved["guards"])

    def _open_dumped(self, job: Job) -> None:
        names = json.loads(job.settings["inputs"])
        self._file = job.model
        self._graph_inputs = json.loads(job.settings["own_inputs"]) if "own_inputs" in job.settings else names
        self._outputs = json.loads(job.settings["picked"]) or slice(None)
        with refusing("this MegEngine cannot load the graph"):
            _, variables = open_graph(self._file, self._outputs)
        named = zip(json.loads(job.settings["outputs"]), variables, strict=True)
        self._signature = Signature(names, [(name, np.dtype(v.dtype).name, [-1]) for name, v in named], [])
        ours, theirs = megengine.Tensor([0.0]).device.physical_name, variables[0].comp_node.physical_name
        if theirs.startswith("gpu") != ours.startswith("gpu"):
            raise Unsupported(f"the graph was dumped for {theirs}, and keeps that device")
        if ours.startswith("multithread") and theirs not in (ours, f"multithread:default:{job.threads}"):
            self.build.notes.append(f"the graph was dumped for {theirs} and keeps it, so it does not use --threads")

    def _compiled(self, *, profiling: bool = False) -> Executable:
        embedded = self._loaded if self._embeds else None
        return Executable(self._file, self._outputs, self._chosen, embedded=embedded, profiling=profiling)

    def _compiled_and_run(self) -> Executable:
        """Runs the graph once, since fast-run and weight packing happen then, and belong to compiling."""
        try:
            (executable := self._compiled())(self._loaded)
        except RuntimeError as error:
            # Fast-run caches a naive algorithm where there is no other, and then rejects it in the next process.
            if "attribute(NAIVE)" not in str(error):
                raise
            self._chosen.append("naive-algorithms")
            (executable := self._compiled())(self._loaded)
        return executable

    def _run_under_nvprof(self) -> None:
        if self._job.device != "cuda":
            self.build.notes.append("focused-nvprof does nothing without a GPU")
            return
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuProfilerStart()
        self.run()
        driver.cuProfilerStop()

    def _feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        names = zip(self._graph_inputs, self._signature.inputs, strict=True)
        return {in_graph: narrow_input(name, inputs[name]) for in_graph, name in names}

    def load(self, inputs: Mapping[str, Array]) -> None:
        if self._embeds and inputs is self._given and not self._guards:
            return
        feeds = self._feeds(inputs)
        for node, magnitude in zip(self._signature.guards, self._guards(feeds) if self._guards else [], strict=True):
            if not np.all(magnitude < _INT32_LIMIT):
                raise Unsupported(f"{node}: its integers do not fit in 32 bits, and MegEngine has no int64")
        is_new, self._loaded, self._given = inputs is not self._given, feeds, inputs
        if self._embeds and is_new:
            self._executable = self._compiled()
            self._executable.run()
        self._executable.load(feeds)

    def run(self) -> None:
        self._executable.run()

    def outputs(self) -> dict[str, Array]:
        results = zip(self._signature.outputs, self._executable.outputs(), strict=True)
        # Only a scalar is reshaped: any other wrong shape is the engine's, and must show.
        return {name: (array if shape else array.reshape(())).astype(dtype) for (name, dtype, shape), array in results}

    def _profiles(self, runs: int) -> list[str]:
        executable, texts = self._compiled(profiling=True), []
        executable(self._loaded)
        for _ in range(runs):
            executable.run()
            texts.append(executable.profiler.get())
        return texts

    def profile(self, runs: int) -> list[Operator]:
        found = []
        for last in map(json.loads, self._profiles(runs)):
            for number, devices in last["profiler"]["device"].items():
                operator = last["graph_exec"]["operator"][number]
                seconds = sum(times["end"] - times["kern"] for times in devices.values())
                found.append(Operator(f"{operator['type']} {number}", operator["type"], 1000 * seconds))
        return found

    def write(self, option: str, folder: Path) -> None:
        self.load(self._job.inputs)
        if option == "dump-cpp-model":
            (folder / GRAPH_FILE).write_bytes(G.dump_graph(self._executable.variables, keep_var_name=2)[0])
        elif option == "get-static-mem-info":
            # MegEngine refuses most paths other than this plain relative one.
            self._compiled().function.get_static_memory_alloc_info("memory")
            shutil.copytree("memory", folder, dirs_exist_ok=True)
        else:
            (folder / "profile.json").write_text(self._profiles(1)[0])

    def export(self, folder: Path) -> dict[str, object]:
        shutil.copyfile(self._file, folder / GRAPH_FILE)
        shutil.copyfile(Path(__file__).with_name("executable.py"), folder / "executable.py")
        library = self._job.files.get("custom-op-lib")
        return {
            **asdict(self._signature),
            "graph_inputs": self._graph_inputs,
            "picked": [] if isinstance(self._outputs, slice) else self._outputs,
            "optimisations": self._chosen,
            "int32_limit": _INT32_LIMIT,
            "library": library and Path(shutil.copy(library, folder)).name,
        }


def _saved(job: Job) -> Any:
    """Returns the settings of the export that is the job's model."""
    return json.loads(job.model.read_text(encoding="utf-8"))


def _save(choice: object, file: Path) -> None:
    file.write_text(json.dumps(choice))


def _deprioritise_sync_thread() -> None:
    """Gives idle priority to the CompNodeSync thread, which wakes 15,000 times a second and would take a core."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith("CompNodeSync"):
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))


def prepare(job: Job) -> Runner:
    with with_kernels_for_the_gpu(job):
        return _prepare(job)


def _prepare(job: Job) -> Runner:
    if job.device == "cuda" and not megengine.is_cuda_available():
        raise Unavailable("MegEngine cannot use this GPU")
    if job.format == "export" and (name := _saved(job)["library"]):
        job = replace(job, files={"custom-op-lib": job.model.with_name(name), **job.files})
    if not job.flag("stock"):
        if job.device == "cpu" and job.format != "mge":
            # On any other CPU device the caller spins while it waits, and so takes a core from the kernels.
            # MegEngine Lite offers this one for deployment, but the Python setter rejects its name.
            CompNode._set_default_device(f"multithread:default:{job.threads}")
        # The first computation starts the sync thread.
        megengine.Tensor([0.0]).numpy()
        _deprioritise_sync_thread()
    if library := job.files.get("custom-op-lib"):
        with refusing(f"MegEngine cannot load {library.name}"):
            custom.load(str(library))
    return _GraphRunner(job)
