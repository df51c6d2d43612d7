"""Names the submodule at which a model's ONNX export parts from the model itself."""

import json
from dataclasses import replace
from pathlib import Path

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Finding, Note
from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._check.compare import compare
from lockstep._check.rule import NEAR
from lockstep._models.transforms import exporter
from lockstep._onnx.model import load_model
from lockstep._render.sentences import add
from lockstep._runner.export_check import export_differs
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._runtime.pool import ServicePool
from lockstep._schema.location import Location
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_INPUTS = "lockstep-inputs.npz"
# Rounding grows by less than this from one submodule to the next.
_JUMP = 20


def _trace(workload: Workload, inputs: Tensors, services: ServicePool, folder: Path) -> None:
    native = workload.model.native
    assert native
    write_npz(folder / _INPUTS, inputs)
    source = replace(native, files=[*native.files, native.files[0].neighbour(folder / _INPUTS)])
    client = services.helper(exporter())
    services.dismiss(exporter())
    with services.progress.step("Exporting the module with its inner tensors") as update:
        client.transform("trace", source, {"inputs": _INPUTS}, folder, lambda detail: update(detail, None))


def _first_to_part(workload: Workload, inputs: Tensors, meter: NoiseMeter, services: ServicePool) -> str:
    """Names the module whose own code computes the first tensor that differs. Raises BackendFailure."""
    with scratch_folder() as folder:
        _trace(workload, inputs, services, folder)
        with meter.plain_session(load_model(folder / "model.onnx").onnx, inputs) as session:
            exported = session.infer()
        original = read_npz(folder / "values.npz", "the module's inner tensors")
        owners: dict[str, str] = json.loads((folder / "owners.json").read_bytes())
        limit = NEAR
        for name, owner in owners.items():
            found = compare(exported[name], original[name], limit)
            if found.difference:
                return owner
            limit = max(limit, _JUMP * (found.rel_rms or 0))
    raise BackendFailure("error", "no one submodule stands out")


def locate_in_export(found: Location, workload: Workload, input_set: int, services: ServicePool) -> bool:
    """Fills in `found` and returns True, if the export differs from the module on that input set."""
    with NoiseMeter(lambda: (), services) as meter:
        if not (difference := export_differs(workload, input_set, meter, services)):
            return False
        found.summary = "the ONNX export differs from the module"
        try:
            found.summary += f", from {_first_to_part(workload, workload.input_sets[input_set], meter, services)} on"
        except BackendFailure as failure:
            add(found, Note.NO_SUBMODULE.of(message=failure.message))
    found.cause, found.evidence = "export", [f"the export against the module, {difference}"]
    add(found, Finding.LOCATED.of(*found.backends, summary=found.summary))
    return True
