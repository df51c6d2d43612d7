"""Implements `--output-name`, which keeps only some of a model's outputs, or makes inner tensors its outputs."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._onnx.model import Model, load_model


def _tensor(model: Model, name: str) -> str:
    """Returns the tensor that a name means. A node's name stands for its first output."""
    nodes = {node.name: node.output[0] for node in model.graph.makers.values() if node.name}
    tensors = [*model.outputs, *filter(None, model.graph.makers)]
    if name not in tensors and name not in nodes:
        advice = choices(name, map(str, [*tensors, *nodes]))
        raise UsageError(f"--output-name: the model has no tensor {name!r}: {advice}")
    return name if name in tensors else nodes[name]


def _cut(model: Model, names: Sequence[str], path: Path) -> None:
    """Saves the model with these outputs. Nodes that lead to none go, or some engines would be timed on those."""
    from lockstep._onnx import editing

    piece = editing.extract(editing.open_model(model, with_data=False), [one.name for one in model.inputs], names)
    for value in (value for value in piece.graph.outputs if value.name not in model.outputs):
        editing.declare(value, model.graph.declaration(value.name).type)
    editing.save_without_data(piece, path)


def pick_outputs(model: Model, given: Sequence[str], notes: list[Diagnostic]) -> Model:
    if not given:
        return model
    names = tuple(dict.fromkeys(_tensor(model, name) for name in given))
    picked = replace(model, outputs=names, all_outputs=model.outputs)
    if model.native and picked.has_inner_outputs:
        notes.append(Note.INNER_TENSORS.of())
        picked = replace(picked, native=None)
    elif model.native and names != model.outputs:
        notes.append(Note.OTHER_OUTPUTS.of())
    if not model.files:
        return picked
    folder = cache_root() / "models" / f"picked-{fingerprint(model.files[0].sha256, names)}"
    build_once(folder, lambda folder: _cut(model, names, folder / "model.onnx"))
    cut = load_model(folder / "model.onnx", model.data_folder)
    return replace(picked, files=cut.files, graph=cut.graph)


def with_extra_outputs(model: Model, tensors: Sequence[str], folder: Path) -> Artifact:
    """Returns the model with more outputs. Protobuf merges what is appended, so no weights are parsed."""
    kinds = {
        name: model.graph.element_type(name) or onnx.TensorProto.FLOAT for name in tensors if name not in model.outputs
    }
    values = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    main, path = model.files[0], folder / "exposed.onnx"
    shutil.copyfile(main.path, path)
    with path.open("ab") as file:
        file.write(onnx.ModelProto(graph=onnx.GraphProto(output=values)).SerializeToString())
    return replace(model.onnx, files=[ArtifactFile.of(path, main.name), *model.files[1:]], settings={})
