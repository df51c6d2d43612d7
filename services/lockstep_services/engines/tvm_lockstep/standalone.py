"""Runs a library with TVM's runtime alone. TVM's Python package would load the compiler too."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# The virtual machine runs Lockstep's kernels through functions whose names start so.
STRETCH = "kernels"
_CPU = 1
# These number the virtual machine's allocators.
_PLAIN, _POOLED = 1, 2


def tvm_folder() -> Path:
    import importlib.util

    if not (spec := importlib.util.find_spec("tvm")):
        raise ModuleNotFoundError("No module named 'tvm'")
    return Path(str(spec.origin)).parent


def load_runtime() -> Any:
    """Returns the module `tvm_ffi`, with the runtime's functions registered."""
    import ctypes
    import importlib
    import os

    import tvm_ffi

    if not tvm_ffi.get_global_func("runtime.config_threadpool", allow_missing=True):
        folders = [*map(Path, filter(None, [os.environ.get("TVM_LIBRARY_PATH")])), tvm_folder() / "lib"]
        if not (found := [path for folder in folders for path in folder.glob("libtvm_runtime.*")]):
            importlib.import_module("tvm")
        # The second library has the operators that sort.
        for path in (*found[:1], *(extra for one in found[:1] for extra in one.parent.glob("libtvm_runtime_extra.*"))):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return tvm_ffi


class Machine:
    def __init__(self, library: Path, threads: int, *, has_free_sizes: bool) -> None:
        import importlib

        self._ffi = ffi = load_runtime()
        # Left alone, TVM uses only the CPUs of the highest top frequency.
        ffi.get_global_func("runtime.config_threadpool")(1, threads)
        # A bundle of object files has to be linked, which only TVM's package does.
        loader = importlib.import_module("tvm").runtime if library.suffix == ".tar" else ffi
        self._library = loader.load_module(str(library))
        # A pool would keep a block for every size that it has seen.
        self._allocator = _PLAIN if has_free_sizes else _POOLED
        try:
            self.module = self.new_module()
        except RuntimeError:
            # A few of TVM's operators, such as Unique, are written in Python.
            importlib.import_module("tvm")
            self.module = self.new_module()

    def new_module(self) -> Any:
        module = self._library["vm_load_executable"]()
        module["vm_initialization"](_CPU, 0, self._allocator)
        return module

    def tensor(self, array: Any) -> Any:
        """Returns a copy that is aligned as TVM needs it."""
        import numpy as np

        ffi, allocate = self._ffi, self._ffi.get_global_func("runtime.TVMTensorAllocWithScope")
        tensor = allocate(ffi.Shape(array.shape), ffi.dtype(array.dtype.name), ffi.device("cpu", 0), None)
        np.copyto(np.from_dlpack(tensor), array)
        return tensor


def arrays(results: Any, names: Sequence[str]) -> dict[str, Any]:
    import numpy as np

    def array(value: Any) -> Any:
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value).copy()
        # The importer turns the output of Shape into a shape object.
        return np.array(value, np.int64) if isinstance(value, tuple | int) else value

    return dict(zip(names, map(array, [results] if len(names) == 1 else results), strict=True))


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    import os

    threads = int(os.environ.get("TVM_NUM_THREADS", 0))
    machine = Machine(folder / settings["library"], threads, has_free_sizes=bool(settings.get("free_axes")))
    main = machine.module["main"]
    return lambda inputs: arrays(
        main(*(machine.tensor(inputs[name]) for name in settings["inputs"])), settings["outputs"]
    )
