"""Makes one decoding step of SmolLM2 with weights of 4 bits, in the form that ONNX Runtime's quantizer gives."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import lockstep
from lockstep._base.cache import cache_root
from lockstep._onnx.model import load_model
from lockstep._onnx.normalising.cached import folded_file

_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# These are the number of tensors in its cache, their heads and their width.
_CACHE = [60, 3, 64]
_SLOTS, _BLOCK = 64, 32


def _in_four_bits(node: onnx.NodeProto, weights: np.ndarray) -> tuple[onnx.NodeProto, list[onnx.TensorProto]]:
    depth, columns = weights.shape
    blocks = weights.T.reshape(columns, -1, _BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2) / -8
    codes = np.clip(np.round(blocks / np.where(scales, scales, 1)) + 8, 0, 15).astype(np.uint8)
    arrays = {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales.ravel()}
    tensors = [numpy_helper.from_array(array, f"{node.output[0]}_{name}") for name, array in arrays.items()]
    inputs, attributes = (
        [node.input[0], *(one.name for one in tensors)],
        {"K": depth, "N": columns, "block_size": _BLOCK},
    )
    return helper.make_node(
        "MatMulNBits", inputs, node.output, node.name, domain="com.microsoft", **attributes
    ), tensors


def _quantize(graph: onnx.GraphProto) -> None:
    known = {one.name: one for one in graph.initializer}
    turned = {one.output[0]: one.input[0] for one in graph.node if one.op_type == "Transpose" and one.input[0] in known}
    for node in [one for one in graph.node if one.op_type == "Gemm" or one.op_type == "MatMul"]:
        if (name := turned.get(node.input[1], node.input[1])) in known:
            is_turned = node.input[1] in turned or any(one.name == "transB" and one.i for one in node.attribute)
            weights = numpy_helper.to_array(known[name])
            narrow, tensors = _in_four_bits(node, weights.T if is_turned else weights)
            node.CopyFrom(narrow)
            graph.initializer.extend(tensors)
    for node in [one for one in graph.node if one.output[0] in turned]:
        graph.node.remove(node)
    read = {name for node in graph.node for name in node.input}
    for one in [one for one in graph.initializer if one.name not in read]:
        graph.initializer.remove(one)


def _export() -> Path | None:
    found = cache_root().glob("models/export_decoder-*/cache.json")
    return next((one.with_name("model.onnx") for one in found if json.loads(one.read_text()) == _CACHE), None)


def save_step(folder: Path) -> tuple[Path, Path]:
    """Returns the model and its inputs."""
    if not _export():
        lockstep.generate(_MODEL, ["onnxruntime"], iterations=1, quick=True, launcher="local")
    export = _export()
    (count, heads, width), random = _CACHE, np.random.default_rng(0)
    inputs = {
        "input_ids": np.array([[500]]),
        "position_ids": np.array([[_SLOTS]]),
        "cache_mask": np.ones((1, _SLOTS), "f"),
    }
    inputs |= {f"cache_{n}": random.standard_normal((1, heads, _SLOTS, width), np.float32) for n in range(count)}
    folded = folded_file(load_model(export), {name: array.shape for name, array in inputs.items()})
    model = onnx.load(folded, load_external_data=False)
    onnx.load_external_data_for_model(model, str(export.parent))
    _quantize(model.graph)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    return folder / "model.onnx", folder / "inputs.npz"
