"""Exports a PyTorch model to an ONNX file."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engines.pytorch.native import named_outputs

_OPSET = 18
SCOPES = "pkg.torch.onnx.name_scopes"
_LAYERS = ("Conv", "Gemm", "MatMul")
# Protobuf's limit is 2 GiB.
_LARGEST_SINGLE_FILE = 1 << 30


class _Flat(torch.nn.Module):
    """Returns a model's outputs as a flat tuple."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: Any) -> Any:
        return tuple(named_outputs(self.model(*tensors)).values())


def _restore_inputs(path: Path, names: Sequence[str], example: Sequence[Any]) -> None:
    """Adds back the unread inputs that the TorchScript exporter drops, because every backend is sent them all."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for name, tensor in zip(names, example, strict=True):
        if all(value.name != name for value in model.graph.input):
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None] * tensor.ndim))
    path.write_bytes(model.SerializeToString())


def export_onnx(
    model: Any,
    example: tuple[Any, ...],
    dims: Mapping[str, Sequence[int | str]],
    outputs: Sequence[str],
    path: Path,
    *,
    has_data_file: bool = False,
) -> None:
    """Exports a model that takes its tensors by position. A name among `dims` makes that size symbolic."""
    symbols = {
        name: {axis: dim for axis, dim in enumerate(sizes) if isinstance(dim, str)} for name, sizes in dims.items()
    }
    names = {"input_names": [*dims], "output_names": [*outputs], "opset_version": _OPSET}
    inner = getattr(model, "inner", None)
    if isinstance(inner, torch.jit.ScriptModule):
        # Tracing flattens its outputs, which may be a dict, and leaves its own branches as they are.
        flat = torch.jit.trace(_Flat(model).eval(), example, check_trace=False)
        torch.onnx.export(flat, example, str(path), dynamo=False, dynamic_axes=symbols, **names)
        _restore_inputs(path, [*dims], example)
        return
    program = getattr(model, "program", None)
    if not program:
        free = {dim: torch.export.Dim.AUTO for axes in symbols.values() for dim in axes.values()}
        shapes = tuple({axis: free[dim] for axis, dim in axes.items()} for axes in symbols.values())
        program = torch.export.export(_Flat(model).eval(), example, dynamic_shapes=(shapes,) if free else None)
    exported = torch.onnx.export(program, verbose=False, **names)
    _name_symbols(exported.model, symbols)
    _drop_metadata(exported.model)
    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    exported.save(path, external_data=has_data_file or size > _LARGEST_SINGLE_FILE)


def export_for_any_batch(
    model: Any, example: tuple[Any, ...], dims: Mapping[str, Sequence[int | str]], outputs: Sequence[str], path: Path
) -> None:
    """Exports like `export_onnx`, with a symbolic batch if the model's code allows one."""
    import onnx

    with contextlib.suppress(Exception):
        # A size of 1 would be taken for a constant.
        doubled = tuple(torch.cat([tensor, tensor]) for tensor in example)
        export_onnx(model, doubled, {name: ["batch", *sizes[1:]] for name, sizes in dims.items()}, outputs, path)
        graph = onnx.load(path, load_external_data=False).graph
        if all(value.type.tensor_type.shape.dim[0].dim_param for value in graph.input):
            return
    export_onnx(model, example, dims, outputs, path)


def _drop_metadata(model: Any) -> None:
    """Removes the exporter's metadata, except for the modules' names.

    It holds this machine's paths, and can outweigh a small model.
    """
    graph = model.graph
    for part in (graph, *graph.inputs, *graph.initializers.values(), *(x for n in graph for x in (n, *n.outputs))):
        scopes = part.metadata_props.get(SCOPES) if getattr(part, "op_type", "") in _LAYERS else None
        part.metadata_props.clear()
        part.metadata_props.update({SCOPES: scopes} if scopes else {})


def _name_symbols(model: Any, symbols: Mapping[str, Mapping[int, str]]) -> None:
    """Gives symbolic sizes their own names, where the exporter calls them s77 and the like."""
    import onnx_ir

    graph, titles = model.graph, dict[str | None, str]()
    for value in graph.inputs:
        for axis, title in symbols.get(value.name, {}).items():
            if isinstance(value.shape[axis], onnx_ir.SymbolicDim):
                titles.setdefault(value.shape[axis].value, title)
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([titles.get(getattr(dim, "value", None), dim) for dim in value.shape])
