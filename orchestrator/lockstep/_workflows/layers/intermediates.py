"""Gets the real values that reach each layer, from one run of the whole model."""

from collections.abc import Collection
from typing import Any

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._engines.backends import parse_backend
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.picking import with_extra_outputs
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


def intermediates(workload: Workload, names: Collection[str], pool: ServicePool) -> Tensors:
    """Returns these tensors for the first input set. The plain engine is asked first, as it compiles nothing."""
    inputs, spec, plain = workload.input_sets[0], workload.spec, plain_engine()
    inner = [name for name in names if name not in inputs]
    if not inner:
        return inputs
    own = next((one for one in spec.backends if one.engine == plain), None) or parse_backend(f"inputs={plain.name}")
    failures = []
    with scratch_folder() as folder:
        added = [name for name in inner if name not in workload.model.outputs]
        model = with_extra_outputs(workload.model, added, folder)
        for backend in (own, *(one for one in spec.backends if one is not own)):
            try:
                client, device = pool.helper(backend), spec.timing.device if backend.gpu else "cpu"
                settings: dict[str, Any] = {"dims": workload.shapes.dims, "device": device, "skip_cache": True}
                with Session(client, backend.without_tuning(), model, inputs, outputs=inner, **settings) as session:
                    return {**inputs, **session.infer()}
            except BackendFailure as failure:
                failures.append(failure)
            finally:
                pool.dismiss(backend)
    raise BackendFailure(failures[0].status, f"no backend gives the model's inner tensors: {failures[0].message}")
