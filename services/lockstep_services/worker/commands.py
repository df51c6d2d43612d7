"""Carries out the server's commands on the worker's main thread."""

import faulthandler
import importlib
import os
import socket
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from lockstep_common.gpus import held_mb
from lockstep_common.padding import differs_only_in, shapes_of
from lockstep_common.topology import cpuset, isolated_cpus
from lockstep_proto._tensors import Array, set_sha256
from lockstep_services.engine_api.adapter import (
    Job,
    NeedsCompiler,
    OptimiserError,
    Runner,
    TransformJob,
    Unavailable,
    Unsupported,
    last_line,
)
from lockstep_services.engine_api.timing import time_calls
from lockstep_services.worker import messages
from lockstep_services.worker.blobs import read_tensors, store_files, write_tensor
from lockstep_services.worker.buckets import BucketRunner
from lockstep_services.worker.cpu_load import CpuTimes, cpu_times
from lockstep_services.worker.engine_finder import engine_variables, install_finder
from lockstep_services.worker.export import export
from lockstep_services.worker.generation import GenerationRunner
from lockstep_services.worker.gpu import select_gpu
from lockstep_services.worker.memory import peak_rss_mb, reset_peak, resident_mb
from lockstep_services.worker.other_outputs import as_tensors
from lockstep_services.worker.process_setup import move_to_cpus, spread_threads
from lockstep_services.worker.requests import Requests
from lockstep_services.worker.serving import OutputSample, serve
from lockstep_services.worker.timing import time_with_copies


def _layout(arrays: Mapping[str, Array]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


def _job_of(bucket: messages.Bucket, whole: Job) -> Job:
    return replace(
        whole,
        model=Path(bucket["model"]),
        format=bucket["format"],
        settings=bucket["settings"],
        inputs=read_tensors(bucket["inputs"]),
        dims=bucket["dims"],
        cache=Path(bucket["cache"]),
        requests=(),
    )


class _Worker:
    """Holds one engine and the model that it last prepared."""

    def __init__(self, engine_name: str, engine_folder: Path, send: Callable[[messages.Event], None]) -> None:
        self._engine_name, self._engine_folder = engine_name, engine_folder
        self._package = install_finder(engine_name, engine_folder)
        self._send = send
        self._cpus = cpuset()
        self._is_on_gpu = False
        self._prepared: Runner | None = None
        self._environment: dict[str, str] = {}
        self._timed_inputs: dict[str, Array] = {}
        self._timed_inputs_loaded = False
        self._timed_sha256 = self._loaded_sha256 = ""
        self._requests = Requests([])
        self._free_axes: dict[str, list[int]] = {}
        # This is the request that was timed last, if no other inputs have been loaded since.
        self._loaded_request: int | None = None
        self._served_sets: list[dict[str, Array]] = []
        self._sample = OutputSample()

    @property
    def _runner(self) -> Runner:
        if self._prepared is None:
            raise ValueError("the last model that this worker was given did not compile")
        return self._prepared

    def _progress(self, message: str) -> None:
        self._send({"progress": {"message": message}})

    def _import(self, module: str) -> ModuleType:
        """Imports a module from the engine's folder, or else the shared tool of that name."""
        is_own = (self._engine_folder / f"{module}.py").exists()
        try:
            package = self._package if is_own else "lockstep_services.tools"
            return importlib.import_module(f"{package}.{module}")
        except Exception as error:
            raise Unavailable(f"{self._engine_name} does not import: {last_line(error)}") from error

    def execute(self, command: messages.Command) -> messages.Result:
        match command:
            case messages.Prepare():
                return self._prepare(command)
            case messages.Infer():
                return self._infer(command)
            case messages.FetchOutputs():
                return self._outputs(Path(command.blobs))
            case messages.Measure():
                return self._measure(command)
            case messages.Serve():
                return self._serve(command)
            case messages.Profile():
                return self._profile(command)
            case messages.Export():
                return self._export(command)
            case messages.Transform():
                return self._transform(command)

    def _prepare(self, command: messages.Prepare) -> messages.Prepared:
        self._prepared = None
        self._cpus = command.cpus or self._cpus
        is_isolated = len(self._cpus) > 1 and not {*self._cpus}.isdisjoint(isolated_cpus())
        # The threads of an earlier model may have been given one CPU each.
        move_to_cpus(self._cpus if is_isolated else command.cpus)
        inputs = self._timed_inputs = read_tensors(command.inputs)
        self._timed_sha256 = set_sha256(inputs)
        self._requests = Requests([*map(read_tensors, command.requests)])
        job = Job(
            model=Path(command.model),
            inputs=inputs,
            dims=command.dims,
            options=command.options,
            threads=command.threads,
            cache=Path(command.cache),
            progress=self._progress,
            device=command.device.partition(":")[0],
            records=Path(command.records).read_text(encoding="utf-8").splitlines() if command.records else [],
            on_record=lambda line: self._send({"progress": {"record": line}}),
            format=command.format,
            settings=command.settings,
            files={name: Path(path) for name, path in command.option_files.items()},
            requests=self._requests.by_size(),
            may_compile=command.may_compile,
        )
        jobs = [_job_of(bucket, job) for bucket in command.buckets]
        self._free_axes = job.free_axes
        gpu = select_gpu(command.device, tf32=job.flag("tf32"))
        self._is_on_gpu = bool(gpu)
        variables = engine_variables(self._package, job)
        os.environ.update(variables)
        # Paths mean nothing on the machine that an export goes to.
        self._environment = {name: value for name, value in variables.items() if "/" not in value}
        adapter = self._import("adapter")
        started = time.perf_counter()
        if jobs:
            self._prepared = BucketRunner(adapter.prepare, jobs, command.padding)
        else:
            self._prepared = GenerationRunner(adapter, job) if "generate" in job.settings else adapter.prepare(job)
        compile_s, build = time.perf_counter() - started, self._runner.build
        options = {**build.options, **({"tf32": job.flag("tf32")} if gpu else {})}
        prepared: messages.Prepared = {
            "options": {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in options.items()},
            "notes": build.notes,
            "fallbacks": build.fallbacks,
            "converter": build.converter,
            "schedules": build.schedules,
            "device": build.remote_device or gpu,
            "experimental": build.experimental or bool(gpu),
            "cannot_run": build.cannot_run,
            "engine_threads": build.threads,
            "any_shape": build.any_shape,
            "free_sizes": build.free_sizes or build.any_shape,
            "loads_slowly": build.loads_slowly or bool(build.remote_device),
            "simulates_int8": build.simulates_int8,
            "compile_s": compile_s,
            "compile_cached": build.cached,
            "newly_cached": not build.cached and any(one.cache.exists() for one in jobs or [job]),
            "inputs_sha256": self._timed_sha256,
        }
        if not build.cannot_run:
            reset_peak()
            [prepared["transfer_ms"]] = time_calls(self._load_timed_inputs, 1, 1)
            [prepared["first_run_ms"]] = time_calls(self._runner.run, 1, 1)
        # A runtime may have given its new threads the CPUs that it saw as it was imported.
        move_to_cpus(command.cpus)
        if is_isolated and not build.cannot_run:
            spread_threads(self._runner.run, self._cpus)
        return prepared

    def _load_timed_inputs(self) -> None:
        self._runner.load(self._timed_inputs)
        self._loaded_sha256, self._timed_inputs_loaded = self._timed_sha256, True
        self._loaded_request = None

    def _check_layout(self, inputs: Mapping[str, Array]) -> None:
        build, first = self._runner.build, self._timed_inputs
        has_types = all(name in inputs and inputs[name].dtype == array.dtype for name, array in first.items())
        # Buckets may have been made for sizes that no request has, and refuse the others themselves.
        is_free = (
            has_types
            and build.free_sizes
            and (
                isinstance(self._runner, BucketRunner)
                or differs_only_in(self._free_axes, shapes_of(inputs), shapes_of(first))
            )
        )
        if not (build.any_shape or is_free or _layout(inputs) == _layout(first)):
            raise ValueError(f"prepared for {_layout(first)}, but given {_layout(inputs)}")

    def _load_other_inputs(self, tensors: list[messages.TensorFile]) -> dict[str, Array]:
        inputs = read_tensors(tensors)
        self._check_layout(inputs)
        self._loaded_sha256, self._timed_inputs_loaded = set_sha256(inputs), False
        self._loaded_request = None
        self._runner.load(inputs)
        return inputs

    def _infer(self, command: messages.Infer) -> messages.Inferred:
        self._load_other_inputs(command.inputs)
        self._runner.run()
        return self._outputs(Path(command.blobs))

    def _outputs(self, blobs: Path) -> messages.Inferred:
        outputs = [write_tensor(name, array, blobs) for name, array in as_tensors(self._runner.outputs()).items()]
        # Hashing a request after each round would lengthen the turns.
        last = None if self._loaded_request is None else self._requests.input_sets[self._loaded_request]
        return {"outputs": outputs, "inputs_sha256": set_sha256(last) if last else self._loaded_sha256}

    def _time(self, command: messages.Measure) -> tuple[list[float], list[messages.TimedCall]]:
        """Drops the discarded calls at once, since thousands of times would look like memory that has leaked."""
        runner, count = self._runner, command.discard + command.samples
        if command.order:
            for index in {*command.order}:
                self._check_layout(self._requests.input_sets[index])
            self._loaded_request, self._timed_inputs_loaded = command.order[-1], False
            return self._requests.time(runner, command.order, command.calls_per_sample, command.discard), []
        inputs = self._load_other_inputs(command.inputs) if command.inputs else self._timed_inputs
        if not command.inputs and not self._timed_inputs_loaded:
            self._load_timed_inputs()
        if command.with_copies:
            samples, calls = time_with_copies(lambda: runner.load(inputs), runner.time, runner.outputs, count)
            return samples[command.discard :], calls[command.discard :]
        samples = runner.time(count, command.calls_per_sample)
        # A generation gives a sample for each of its steps.
        return samples[command.discard * len(samples) // count :], []

    def _measure(self, command: messages.Measure) -> messages.Round:
        runner = self._runner
        before_mb = resident_mb(collects_garbage=command.collect_garbage)
        before = cpu_times(self._cpus)
        samples, calls = self._time(command)
        result = self._load_since(before)
        result["growth_mb"] = resident_mb(collects_garbage=command.collect_garbage) - before_mb
        result["samples_ms"], result["calls"] = samples, calls
        if isinstance(runner, GenerationRunner):
            result["first_tokens_ms"] = runner.first_tokens_ms[command.discard :]
        return result

    def _peak_mb(self) -> float:
        """Returns the memory of the device that the model runs on, without what the worker itself keeps."""
        if self._is_on_gpu:  # Engines keep what they have allocated there, so this is their peak.
            return held_mb()
        kept_mb = self._runner.kept_mb if isinstance(self._runner, GenerationRunner) else 0
        return peak_rss_mb() - self._requests.kept_mb - kept_mb

    def _load_since(self, before: CpuTimes) -> messages.Round:
        """Returns a round without samples."""
        after, result = cpu_times(self._cpus), messages.Round(samples_ms=[], calls=[])
        if not self._runner.build.remote_device:
            result["peak_rss_mb"] = self._peak_mb()
            result["wall_s"] = after.wall - before.wall
            result["other_cpu_s"] = after.others - before.others
            result["stolen_cpu_s"] = after.stolen - before.stolen
        return result

    def _serve(self, command: messages.Serve) -> messages.InstanceTimes:
        if self._runner.build.remote_device:
            raise Unsupported("a remote device cannot be put under load, since every call would cross the network")
        sets = self._served_sets = self._served_sets or [*map(read_tensors, command.input_sets)]
        if not sets:
            raise ValueError(f"it needs input sets like {_layout(self._timed_inputs)}")
        for inputs in sets:
            self._check_layout(inputs)
        self._timed_inputs_loaded, self._loaded_sha256, self._loaded_request = False, "", None
        before_mb = resident_mb()
        before = cpu_times(self._cpus)
        result = serve(self._runner, sets, command, self._sample)
        result["load"] = self._load_since(before)
        result["load"]["growth_mb"] = resident_mb() - before_mb
        result["sampled"] = [
            {
                "input_set": index,
                "inputs_sha256": set_sha256(sets[index]),
                "outputs": [write_tensor(name, array, Path(command.blobs)) for name, array in outputs.items()],
            }
            for index, outputs in self._sample.take_new()
        ]
        return result

    def _profile(self, command: messages.Profile) -> messages.Profiled:
        if not self._timed_inputs_loaded:
            self._load_timed_inputs()
        calls = defaultdict(list)
        for call in self._runner.profile(command.runs):
            calls[call.name, call.kind].append(call.ms)
        return {
            "operators": [
                {"name": name, "kind": kind, "calls": len(times) / command.runs, "ms": sum(times) / command.runs}
                for (name, kind), times in calls.items()
            ]
        }

    def _export(self, command: messages.Export) -> messages.Artifact:
        folder = Path(tempfile.mkdtemp())
        if command.option:
            self._runner.write(command.option, folder)
        else:
            export(self._runner, self._package, self._timed_inputs, self._free_axes, self._environment, folder)
        paths = sorted(
            (path for path in folder.rglob("*") if path.is_file()), key=lambda path: path != folder / "run.py"
        )
        return {"format": "export", "files": store_files(folder, paths, command.blobs)}

    def _transform(self, command: messages.Transform) -> messages.Artifact:
        folder = Path("result").absolute()
        folder.mkdir()
        module = self._import(command.name)
        kind, paths = module.transform(
            TransformJob(
                Path(command.source), command.format, command.settings, command.options, folder, self._progress
            )
        )
        return {"format": kind, "files": store_files(folder, paths, command.blobs)}


def _failure(error: Exception) -> messages.Failure:
    kinds: dict[type, messages.FailureKind] = {Unsupported: "KIND_UNSUPPORTED", Unavailable: "KIND_UNAVAILABLE"}
    name = "it ran out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return {
        "kind": kinds.get(type(error), "KIND_ERROR"),
        "message": str(error)[:2000] if type(error) in kinds else f"{name}: {last_line(error)}",
        "details": traceback.format_exc()[-8000:],
        "in_optimiser": isinstance(error, OptimiserError),
    }


def work(engine_name: str, engine_folder: Path, descriptor: int) -> None:
    """Answers the commands that arrive on the socket `descriptor` until the server closes it."""
    faulthandler.enable()
    # A compiler that inherited the socket would hide this process's death from the service.
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)

    def send(event: messages.Event) -> None:
        channel.sendall(messages.encode_event(event))

    worker = _Worker(engine_name, engine_folder, send)
    for line in channel.makefile("rb"):
        command = messages.decode_command(line)
        try:
            send({"result": worker.execute(command)})
        except NeedsCompiler:
            send({"needs_compiler": True})
        except Exception as error:
            send({"failure": _failure(error)})
