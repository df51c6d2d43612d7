"""Runs one step of a pipeline, from the folder that the previous step left to a new one.

A folder holds model.onnx, details.json for the report, and state.pt, from which the model that can be trained is
made again. Once it is quantized, float.onnx is the graph behind it.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import torch

from lockstep_services.engines.pytorch.native import named_tensors
from lockstep_services.engines.pytorch.onnx_export import export_onnx
from lockstep_services.tools.compression.distillation import distill_epoch, make_optimizer, rates_to_try
from lockstep_services.tools.compression.layers import load_folded, short_name
from lockstep_services.tools.compression.measures import ReferenceOutputs, count_macs, in_chunks
from lockstep_services.tools.compression.qdq import to_onnx
from lockstep_services.tools.compression.quant_params import Plan
from lockstep_services.tools.compression.quantization import quantize, unquantize
from lockstep_services.tools.compression.rows import Rows, Tensors
from lockstep_services.tools.compression.simulation import Simulation, fixed_batch

# This many training samples tell whether an epoch has helped.
_PROBED_SAMPLES = 256


class SelectedOutputs(torch.nn.Module):
    """Wraps a user's module so that it takes any batch size and returns only the outputs at these indices."""

    def __init__(self, model: Any, outputs: list[int], batch: int | None) -> None:
        super().__init__()
        self.model, self._outputs, self._batch = model, outputs, batch

    def forward(self, *tensors: Any) -> Tensors:
        return in_chunks(self._run, tensors, self._batch)

    def _run(self, *tensors: Any) -> Tensors:
        outputs = [*named_tensors(self.model(*tensors)).values()]
        return tuple(outputs[number] for number in self._outputs)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _load(model: Any, weights: Mapping[str, Any]) -> None:
    """Copies weights into a model. load_state_dict would fail on the dots in ONNX's names."""
    for name, tensor in model.state_dict().items():
        tensor.copy_(weights[name])


class CompressionSteps:
    """Prunes, quantizes or distills one baseline model, a step at a time."""

    def __init__(self, baseline: Path, module: Any, all_outputs: list[str], progress: Callable[[str], None]) -> None:
        """Reads the baseline's signature.

        `module` is the model itself, if it is PyTorch's. It takes its tensors by position, and is not changed.
        """
        self._baseline, self._progress = baseline, progress
        graph = onnx.load(baseline, load_external_data=False).graph
        self._batch, self._outputs = fixed_batch(graph), [value.name for value in graph.output]
        self._dims = {
            value.name: [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
            for value in graph.input
        }
        self._module: Any = None
        if module is not None:
            self._module = SelectedOutputs(
                module, [all_outputs.index(name) for name in self._outputs], self._batch
            ).eval()

    @functools.cached_property
    def _teacher(self) -> Any:
        return self._module or Simulation(load_folded(self._baseline))

    def _example(self, rows: Rows) -> Tensors:
        return rows.take([index % rows.count for index in range(self._batch or 2)])

    def copy(self) -> Any:
        """Returns a copy of the module for training."""
        return deepcopy(self._module).requires_grad_(True)

    def restore(self, folder: Path, rows: Rows) -> tuple[Any, dict[str, Any]]:
        """Returns the model as a step left it, and that step's state."""
        state = torch.load(folder / "state.pt", weights_only=True)
        if "plan" in state:
            student = Simulation(onnx.load(folder / "float.onnx"))
            student.quantization.plan = Plan(**state["plan"])
        else:
            from lockstep_services.tools.compression.channels import cut

            student = cut(self.copy(), self._example(rows), state["dropped"])
        if weights := state.pop("weights", None):
            _load(student, weights)
        return student.eval(), state

    def write_onnx(self, student: Any, rows: Rows, folder: Path) -> None:
        self._progress("writing the ONNX file")
        if isinstance(student, Simulation):
            onnx.save(to_onnx(student), folder / "model.onnx")
        else:
            with torch.no_grad():
                export_onnx(student, tuple(self._example(rows)), self._dims, self._outputs, folder / "model.onnx")

    def macs(self, rows: Rows, student: Any = None) -> int:
        return count_macs(student or self._teacher, self._example(rows))

    def run(self, tool: str, settings: Mapping[str, Any], rows: Rows, before: Path | None, folder: Path) -> None:
        student, state, details = getattr(self, f"_{tool}")(settings, rows, before)
        self.write_onnx(student, rows, folder)
        if isinstance(student, Simulation):
            onnx.save(student.onnx, folder / "float.onnx")
        torch.save(state, folder / "state.pt")
        (folder / "details.json").write_text(json.dumps(details), encoding="utf-8")

    def _prune(self, settings: Mapping[str, Any], rows: Rows, _before: None) -> tuple[Any, Any, Any]:
        # Only pruning needs Torch-Pruning.
        from lockstep_services.tools.compression.pruning import prune

        student, dropped, groups = prune(self.copy(), self._example(rows), rows, settings, self._progress)
        details = {
            "macs_before": self.macs(rows),
            "macs": self.macs(rows, student),
            "channels": [group | {"name": short_name(group["name"])} for group in groups],
        }
        return student, {"dropped": dropped, "weights": student.state_dict()}, details

    def _quantize(self, settings: Mapping[str, Any], rows: Rows, before: Path | None) -> tuple[Any, Any, Any]:
        self._progress("reading the graph")
        student = Simulation(load_folded(before / "model.onnx" if before else self._baseline))
        macs = self.macs(rows, student)
        layers = quantize(student, rows, macs, settings, self._progress)
        assert student.quantization.plan
        sensitivity = [{key: _finite(value) for key, value in layer.items()} for layer in layers]
        details = {"macs_before": macs, "macs": macs, "sensitivity": sensitivity}
        return student, {"plan": dataclasses.asdict(student.quantization.plan)}, details

    def _unquantize(self, settings: Mapping[str, Any], rows: Rows, before: Path) -> tuple[Any, Any, Any]:
        student, _ = self.restore(before, rows)
        unquantize(student, [(kind, number) for kind, number in settings["layers"]])
        return student, {"plan": dataclasses.asdict(student.quantization.plan), "weights": student.state_dict()}, {}

    def _distill(self, settings: Mapping[str, Any], rows: Rows, before: Path) -> tuple[Any, Any, Any]:
        student, state = self.restore(before, rows)
        reference = ReferenceOutputs(self._teacher, rows, _PROBED_SAMPLES).require("distilling")
        if settings["epoch"] == 1:
            state["first_error"] = reference.error(student)
        weights = deepcopy(student.state_dict())
        for rate in [state["rate"]] if settings["epoch"] > 1 else rates_to_try(settings, state["first_error"], rows):
            _load(student, weights)
            optimizer = make_optimizer(student, settings, rate)
            if settings["epoch"] > 1:
                optimizer.load_state_dict(state["optimizer"])
            distill_epoch(student, self._teacher, optimizer, rows, settings, self._progress)
            if has_helped := reference.error(student) < state["first_error"]:
                break
        state |= {"weights": student.state_dict(), "optimizer": optimizer.state_dict(), "rate": rate}
        return student, state, {"has_helped": has_helped}
