"""Keeps compiled libraries in the cache. What is compiled into them is left to a subclass."""

import abc
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep_services.engine_api import Job, load_with_shapes
from lockstep_services.engines.tvm.budget import Budget
from lockstep_services.engines.tvm.cuda import compiles_kernels
from lockstep_services.engines.tvm.devices import DeviceSession, RpcAddress
from lockstep_services.engines.tvm.library import Library
from lockstep_services.engines.tvm.targets import Target

if TYPE_CHECKING:
    import onnx


class Builder(abc.ABC):
    """Builds one job's library. A subclass imports its compiler late, since a cached library does not need it."""

    def __init__(self, job: Job, target: Target, address: RpcAddress | None) -> None:
        self.job = job
        self.target = target
        self.address = address
        self.can_run = target.name == "host" or address is not None
        self.keeps_source = target.accelerator == "cuda" and not compiles_kernels()

    @abc.abstractmethod
    def untuned(self) -> tuple[Library, bool]:
        """Returns the library, and whether it was in the cache."""

    @abc.abstractmethod
    def tuned(self) -> Library:
        """Runs the trials that the job still lacks, and applies its records."""

    def build(self) -> tuple[Library, bool]:
        """Returns the library, and whether it was in the cache."""
        job = self.job
        if not (job.records or Budget.of(job).total(1)):
            return self.untuned()
        if (plan := job.cache / self._name("plan", job.records)).exists():
            return Library.read(plan), True
        library = self.tuned()
        # The name is computed again, so that it covers the records that tuning has added.
        job.cached(self._name("plan", job.records), library.write)
        return library, False

    def path(self, library: Library) -> Path:
        return self.job.cache / library.folder / self.target.library

    def open_device(self) -> DeviceSession:
        return DeviceSession(self.address, self.target.accelerator, self.job.threads)

    def cached(self, key: object, compile_to: Callable[[Path, Library], None]) -> tuple[Library, bool]:
        """`compile_to` writes the library's file, and fills in how it went. `key` tells a job's libraries apart."""
        name = self._name("library", key)

        def build(folder: Path) -> None:
            graph = self._model.graph
            library = Library(name, [value.name for value in graph.input], [value.name for value in graph.output])
            compile_to(folder / self.target.library, library)
            library.write(folder)

        folder, was_cached = self.job.cached(name, build)
        return Library.read(folder), was_cached

    @functools.cached_property
    def module(self) -> Any:
        """Returns the model as TVM's importer gives it."""
        self.job.progress("importing")
        module = self._import(self._model)
        self.job.progress("compiling")
        return module

    def _import(self, model: "onnx.ModelProto") -> Any:
        from lockstep_services.engines.tvm.importing import import_model

        return import_model(model)

    @functools.cached_property
    def _model(self) -> "onnx.ModelProto":
        return load_with_shapes(self.job)

    def _name(self, kind: str, key: object) -> str:
        # The options already name the cache's folder. Variables and tools decide the rest.
        variant = self.target.name, self.target.library, self.keeps_source
        return f"{kind}-{hashlib.sha256(repr((variant, key)).encode()).hexdigest()[:16]}"
