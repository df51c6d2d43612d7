"""Imports ONNX through Relay, quantizes it if asked, and builds it at opt_level 3."""

import functools
import hashlib
import json
import logging
import subprocess
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from lockstep_proto._tensors import Array
from lockstep_services.engine_api import Job, Unsupported, load_with_shapes, refusing
from lockstep_services.engines.tvm.budget import Budget

LIBRARY = "model.so"


def _link(library: str, objects: Sequence[str], **_: Any) -> None:
    subprocess.run(["ld", "-shared", "-o", library, *objects], check=True)


def _restore_onnx_mapping() -> None:
    """Relay's importer reads a table that onnx has since removed."""
    import onnx

    table = {kind: onnx.helper.tensor_dtype_to_np_dtype(kind) for kind in onnx.helper.get_all_tensor_dtypes()}
    module: Any = sys.modules.setdefault("onnx.mapping", types.ModuleType("onnx.mapping"))
    module.TENSOR_TYPE_TO_NP_TYPE = table


def _calibration_batches(job: Job) -> Iterator[dict[str, Array]]:
    """Yields the file's rows in batches of the shapes that the model is built for."""
    with refusing("quantize= takes an .npz or .npy file of plain arrays"):
        loaded = np.load(job.files["quantize"])
        arrays = {next(iter(job.inputs)): loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    for name, like in job.inputs.items():
        if (
            name not in arrays
            or not like.ndim
            or arrays[name].shape[1:] != like.shape[1:]
            or len(arrays[name]) < len(like)
        ):
            raise Unsupported(f"quantize= needs the array {name!r}, with enough rows to fill the shape {like.shape}")
    for number in range(min(len(arrays[name]) // len(like) for name, like in job.inputs.items())):
        yield {x: arrays[x][number * len(y) :][: len(y)].astype(y.dtype) for x, y in job.inputs.items()}


class Compiler:
    """Builds one job's library. It imports Relay late, since a cached library does not need it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.mcpu = str(job.options.get("mcpu") or tvm.get_global_func("target.llvm_get_system_cpu")())
        self._target = tvm.target.Target({"kind": "llvm", "mcpu": self.mcpu})

    @property
    def _log(self) -> list[str]:
        return [line for line in self._job.records if "config" in json.loads(line)]

    @functools.cached_property
    def _imported(self) -> tuple[Any, Any, list[str]]:
        from tvm import relay

        job, model = self._job, load_with_shapes(self._job)
        job.progress("importing")
        _restore_onnx_mapping()
        with refusing("Relay's importer cannot take the model"):
            module, weights = relay.frontend.from_onnx(model)
        if "quantize" in job.files:
            job.progress("quantizing")
            batches = [*_calibration_batches(job)]
            settings = relay.quantize.qconfig(calibrate_mode="kl_divergence", weight_scale="max")
            with refusing("relay.quantize cannot take the model"), settings, self._target:
                module, weights = relay.quantize.quantize(module, weights, batches), {}
        return module, weights, [value.name for value in model.graph.output]

    def _name(self) -> str:
        return f"relay-{hashlib.sha256(repr(self._log).encode()).hexdigest()[:16]}"

    def build(self) -> tuple[Path, bool]:
        """Returns the library's folder, and whether it was in the cache."""
        job = self._job
        # AutoTVM warns once for each operator that has no record.
        logging.getLogger("autotvm").setLevel(logging.ERROR)
        if job.records and not self._log and not {"trials", "task-trials"} & job.options.keys():
            raise Unsupported("the records hold no AutoTVM log, which is all that a TVM with Relay takes")
        if Budget.of(job).total(1) and not (job.cache / self._name()).exists():
            from lockstep_services.engines.tvm.relay.tuning import tune

            tune(job, self._tasks(), self._log, self._target)
        return job.cached(self._name(), self._compile)

    def _tasks(self) -> list[Any]:
        from tvm import autotvm

        module, weights, _ = self._imported
        with refusing("Relay cannot compile the model"):
            return [*autotvm.task.extract_from_program(module["main"], weights, self._target)]

    def _compile(self, folder: Path) -> None:
        from tvm import autotvm, relay

        (module, weights, outputs), notes = self._imported, ["it is built with Relay, for the graph executor"]
        with refusing("AutoTVM cannot read the records"):
            best = autotvm.apply_history_best([*filter(None, map(autotvm.record.decode, self._log))])
        if self._log:
            covered = [best.query(self._target, task.workload) for task in self._tasks()]
            notes.append(
                f"AutoTVM's records cover {sum(not one.is_fallback for one in covered)} of {len(covered)} tasks"
            )
        self._job.progress("compiling")
        with refusing("Relay cannot compile the model"), best, tvm.transform.PassContext(opt_level=3):
            built = relay.build(module, self._target, params=weights)
        built.export_library(str(folder / LIBRARY), fcompile=_link)
        (folder / "library.json").write_text(json.dumps({"outputs": outputs, "notes": notes}), encoding="utf-8")
