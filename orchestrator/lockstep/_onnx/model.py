"""Reads and checks an ONNX file."""

import graphlib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.files import first_bytes
from lockstep._base.limits import GRAPH_DEPTH, INLINED_NODES, MODEL_BYTES, ONNX_FILE_BYTES, too_deep
from lockstep._onnx import text_syntax
from lockstep._onnx.graph import Graph, all_nodes, all_tensors, dtype_name, nested, subgraphs
from lockstep._onnx.structure import DATA_FIELDS, TooDeep, skim
from lockstep_proto._blobs import inside
from lockstep_proto._tensors import DTYPES, TEXT

# Shape inference and the input generator read constants up to this size.
_SMALL_ELEMENTS = 1024


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: str
    # Each is a size, a symbolic name, or "" for an unnamed one. None if the rank is unknown.
    dims: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Model:
    # These are the ONNX file, then its external data. This is empty where there is no ONNX file.
    files: tuple[ArtifactFile, ...]
    inputs: tuple[ModelInput, ...]
    outputs: tuple[str, ...]
    graph: Graph
    # This is for the engines that read its own format.
    native: Artifact | None = None
    # This says why there is no ONNX file.
    refusal: str = ""
    # This is the hash of what the user gave, where that is not the ONNX file.
    identity: str = ""
    # These are the outputs that it had before `outputs` were picked, if they were.
    all_outputs: tuple[str, ...] = ()
    # These tell a worker how to run the ONNX file, if that is more than calling it.
    settings: Mapping[str, str] = field(default_factory=dict, compare=False)
    # A worker gets these files too, such as forms with fixed sizes that it runs in place of the ONNX file.
    extra_files: tuple[ArtifactFile, ...] = ()
    # It takes these inputs in other types than the case's own model.
    input_dtypes: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def sha256(self) -> str:
        return self.identity or ArtifactFile.digest_of(self.files)

    @property
    def picked_outputs(self) -> tuple[str, ...]:
        """Returns the outputs that the user has picked, and none if all are wanted."""
        return self.outputs if self.all_outputs else ()

    @property
    def has_inner_outputs(self) -> bool:
        """Says whether the user has picked a tensor that is none of the model's own outputs."""
        return not set(self.outputs) <= set(self.all_outputs or self.outputs)

    @property
    def size_bytes(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    @property
    def data_folder(self) -> Path:
        """Returns the folder that the names of its external data start from."""
        last = self.files[-1]
        return last.path.parents[len(Path(last.name).parts) - 1]

    @property
    def onnx(self) -> Artifact:
        return Artifact("onnx", (*self.files, *self.extra_files), self.settings, self.input_dtypes)

    @property
    def scores(self) -> str:
        """Names the output that accuracy is taken from."""
        return "logits" if "logits" in self.outputs else self.outputs[0]

    def artifact_for(self, formats: Collection[str]) -> Artifact:
        if self.native and self.native.format in formats:
            return self.native
        if not self.files:
            raise BackendFailure("unsupported", self.refusal)
        return self.onnx


def _input_spec(value: onnx.ValueInfoProto, path: Path) -> ModelInput:
    tensor = value.type.tensor_type
    dtype = dtype_name(tensor.elem_type)
    if dtype not in (*DTYPES, TEXT):
        kinds = ", ".join(sorted(DTYPES))
        raise UsageError(f"{path}: input {value.name!r} is {dtype}; inputs must be strings, or one of {kinds}")
    declared = tensor.shape.dim
    dims = (dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in declared)
    return ModelInput(value.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def _depth(graph: onnx.GraphProto) -> int:
    return max((1 + _depth(inner) for node in graph.node for inner in subgraphs(node)), default=0)


def check_names(names: Iterable[str | bytes], path: Path) -> None:
    """Refuses a name that is not UTF-8. Protobuf gives it as bytes, which no engine's Python interface takes."""
    if odd := next((name for name in names if isinstance(name, bytes)), None):
        raise UsageError(f"{path}: the name {repr(odd)[1:]} is not UTF-8, which ONNX requires: rename it")


def _check_functions(model: onnx.ModelProto, path: Path) -> None:
    """Counts the nodes that inlining would give, without inlining."""

    def calls(nodes: Collection[onnx.NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in nested(nodes)]

    bodies = {(one.domain, one.name, one.overload): calls(one.node) for one in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = sum(sizes[call] for call in bodies[key]) if key in bodies else 1
    except graphlib.CycleError as error:
        raise UsageError(f"{path}: its function {error.args[1][0][1]!r} calls itself") from None
    if bodies and sum(sizes.get(call, 0) for call in calls(model.graph.node)) > INLINED_NODES:
        raise UsageError(f"{path}: its functions expand to more than the limit of {INLINED_NODES:,} nodes")


def _parse(file: Path, path: Path) -> onnx.ModelProto:
    """Reads a binary `file`. Errors name `path`, which is the one that the user gave."""
    if (size := file.stat().st_size) > ONNX_FILE_BYTES:
        raise UsageError(f"{path} is over the limit of 2 GiB for one ONNX file: save its weights as external data")
    try:
        with file.open("rb") as opened:
            model = onnx.load_model_from_string(bytes(skim(opened, size)))
    except (DecodeError, ValueError) as error:
        if isinstance(error, TooDeep) or re.search("depth|deep", str(error), re.IGNORECASE):
            raise too_deep(path) from None
        raise UsageError(f"{path} is no ONNX model, or is truncated") from None
    if _depth(model.graph) > GRAPH_DEPTH:
        raise too_deep(path)
    _check_functions(model, path)
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{path} is no ONNX model, or is truncated: it has no outputs or no opset")
    values = [*model.graph.input, *model.graph.output]
    sizes = [dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    check_names([*(value.name for value in values), *sizes, *(node.op_type for node in all_nodes(model))], path)
    return model


def _external_ends(model: onnx.ModelProto) -> dict[str, int]:
    """Returns how many bytes the model reads of each file of external data."""
    ends: dict[str, int] = {}
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries.get("location", "")
            if isinstance(location, bytes):
                raise ValueError(f"the file name {location!r} is not UTF-8")
            ends[location] = max(ends.get(location, 0), int(entries.get("offset", 0)) + int(entries.get("length", 0)))
    return ends


def external_locations(path: Path) -> list[str]:
    """Returns the files that a model refers to, relative to its folder. `load_model` reports a faulty one."""
    try:
        return [location for location in sorted(_external_ends(_parse(path, path))) if inside(path.parent, location)]
    except ValueError:
        return []


def _link_targets(path: Path) -> list[Path]:
    """Returns the folders into which a model's external data may be linked."""
    folders = [path.parent, path.resolve().parent]
    # Hugging Face's cache is made of links, into a repository's own blobs or into those that all of them share.
    for snapshots in path.absolute().parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            folders += [snapshots.parent / "blobs", snapshots.parents[1] / "blobs"]
    return [folder.resolve() for folder in folders]


def _external_files(model: onnx.ModelProto, path: Path, folder: Path) -> list[ArtifactFile]:
    ends = _external_ends(model)
    if sum(ends.values()) > MODEL_BYTES:
        raise ValueError(f"it is over the limit of {MODEL_BYTES >> 30} GiB")
    files = []
    for location, end in sorted(ends.items()):
        file = inside(folder, location)
        first_bytes(file, "the model's external data")
        if folder == path.parent and not any(map(file.resolve().is_relative_to, _link_targets(path))):
            raise ValueError(f"{file} is a link to a file outside the model's folder")
        if file.stat().st_size < end:
            raise ValueError(f"{file} is truncated: the model reads {end} bytes of it")
        files.append(ArtifactFile.of(file, location))
    return files


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in all_tensors(model):
        if math.prod(tensor.dims) > _SMALL_ELEMENTS:
            for name in DATA_FIELDS:
                tensor.ClearField(name)
            tensor.data_location = onnx.TensorProto.EXTERNAL
    # It is parsed afresh, because a message keeps the memory of its cleared fields.
    return onnx.load_model_from_string(model.SerializeToString())


def load_whole(model: Model) -> onnx.ModelProto:
    """Loads the model with all of its weights. ONNX's own loader refuses the links in a model hub's cache."""
    whole = onnx.load_model_from_string(model.files[0].path.read_bytes())
    paths = {file.name: file.path for file in model.files[1:]}
    for tensor in all_tensors(whole):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            with paths[entries["location"]].open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                tensor.raw_data = file.read(int(entries.get("length", -1)))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return whole


def load_model(path: Path, data_folder: Path | None = None) -> Model:
    """Loads a model whose external data lies beside it, or in `data_folder` if it was cut from a model there."""
    first_bytes(path, "the model")
    file = text_syntax.as_binary(path) if path.suffix.lower() in text_syntax.SUFFIXES else path
    model = _parse(file, path)
    try:
        external = _external_files(model, path, data_folder or path.parent)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: its external data cannot be used: {error}") from error
    model = _without_weights(model)
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return Model(
        files=(ArtifactFile.of(file), *external),
        inputs=tuple(_input_spec(value, path) for value in model.graph.input if value.name not in weights),
        outputs=tuple(dict.fromkeys(value.name for value in model.graph.output)),
        graph=Graph(model),
    )
