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
from lockstep._onnx.graph import names_read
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
    whole = onnx.load_model_from_string(model.files[0].path.read_bytes())
    graph, needed, pending = whole.graph, set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += names_read(model.graph.makers[name]) if name in model.graph.makers else []
    declared = {value.name: onnx.ValueInfoProto(name=value.name, type=value.type) for value in graph.output}
    weights = {tensor.name for tensor in graph.initializer}
    for entries, is_kept in (
        (graph.node, lambda node: needed.intersection(node.output)),
        (graph.initializer, lambda tensor: tensor.name in needed),
        (graph.input, lambda value: value.name in needed or value.name not in weights),
        (graph.value_info, lambda value: value.name in needed and value.name not in names),
        (graph.output, lambda _: False),
    ):
        for index in reversed([index for index, entry in enumerate(entries) if not is_kept(entry)]):
            del entries[index]
    graph.output.extend(declared.get(name) or model.graph.declaration(name) for name in names)
    path.write_bytes(whole.SerializeToString())


def pick_outputs(model: Model, given: Sequence[str], notes: list[Diagnostic]) -> Model:
    if not given:
        return model
    names = tuple(dict.fromkeys(_tensor(model, name) for name in given))
    picked = replace(model, outputs=names, all_outputs=model.outputs)
    if model.native and not set(names) <= set(model.outputs):
        notes.append(Note.INNER_TENSORS.of())
        picked = replace(picked, native=None)
    elif model.native and names != model.outputs:
        notes.append(Note.OTHER_OUTPUTS.of())
    if not model.files:
        return picked
    folder = cache_root() / "models" / f"picked-{fingerprint(model.files[0].sha256, names)}"
    build_once(folder, lambda folder: _cut(model, names, folder / "model.onnx"))
    cut = load_model(folder / "model.onnx", model.files[0].path.parent)
    return replace(picked, files=cut.files, graph=cut.graph)


def with_extra_outputs(model: Model, tensors: Sequence[str], folder: Path) -> Artifact:
    """Returns the model with more outputs. Protobuf merges what is appended, so no weights are parsed."""
    kinds = {name: model.graph.element_type(name) or onnx.TensorProto.FLOAT for name in tensors}
    values = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    main, path = model.files[0], folder / "exposed.onnx"
    shutil.copyfile(main.path, path)
    with path.open("ab") as file:
        file.write(onnx.ModelProto(graph=onnx.GraphProto(output=values)).SerializeToString())
    return Artifact("onnx", [ArtifactFile.of(path, main.name), *model.files[1:]])
