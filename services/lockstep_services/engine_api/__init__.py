"""This package is the public interface for engine adapters.

An engine is a folder with an `engine.toml` and an `adapter.py`. The adapter defines `prepare(job: Job) -> Runner`. If
the engine reads environment variables as it is imported, its `__init__.py` returns them from `environment(job)`.

These modules in the folder are optional:

- `standalone.py` goes with `Runner.export`. Its `load(folder, settings)` returns a function that turns inputs into
  outputs. `run(folder, settings, inputs)` may stand in its place, but loads the model on every call.
- `direct.py` has one function that runs an ONNX file through the engine's own API, for the reproducers of `locate`.
- `describe.py` gives the inputs and outputs of a model in one of the engine's own `formats`. The helpers for that are
  not public yet.

The worker imports the folder as `lockstep_services.engines.NAME`, so its modules import each other by relative imports.
Only the names in `__all__` are public. This package needs NumPy, so the server never imports it.
"""

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import (
    Build,
    Job,
    NeedsCompiler,
    Operator,
    Runner,
    Unavailable,
    Unsupported,
    refusing,
)
from lockstep_services.engine_api.model_loading import load_with_shapes

__all__ = [
    "Array",
    "Build",
    "Job",
    "NeedsCompiler",
    "Operator",
    "Runner",
    "Unavailable",
    "Unsupported",
    "load_with_shapes",
    "refusing",
]
