"""Starts a run's services and hashes its model while the rest of Lockstep is still being imported.

This module must import neither NumPy, ONNX nor gRPC, since they are what it runs beside.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from lockstep._base.artifacts import hash_ahead
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request
from lockstep._engines.backends import default_backends, on_device
from lockstep._runtime.pool import ServicePool, expected_threads


@contextlib.contextmanager
def head_start(model: str, request: Request) -> Iterator[ServicePool]:
    """Yields the pool for the run. It starts nothing for a model that may first need another service to read it."""
    with contextlib.closing(ServicePool(request.settings, Progress())) as pool:
        # The run meets any error again, and reports it in its usual place.
        with contextlib.suppress(UsageError, OSError):
            if is_file := model.endswith(".onnx") and Path(model).is_file():
                hash_ahead(Path(model))
            if (is_file or model.startswith("ops:")) and not request.settings.against:
                spec = request.applied_to(CaseSpec.of(model))
                backends = on_device(spec.backends or default_backends(spec.timing.device), spec.timing.device)
                if pool.are_built(backends):
                    pool.launch(backends, expected_threads(spec))
        yield pool
