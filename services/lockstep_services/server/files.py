"""Gives the blobs of a request the paths under which a worker reads them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._blobs import inside, read_chunks
from lockstep_services.server.lease import HeldLease
from lockstep_services.worker import messages


def tensor_files(lease: HeldLease, tensors: Iterable[pb.Tensor]) -> list[messages.TensorFile]:
    return [
        {"name": t.name, "dtype": t.dtype, "shape": list(t.shape), "path": str(lease.blob(t.sha256))} for t in tensors
    ]


def write_artifact(lease: HeldLease, artifact: pb.Artifact, folder: Path) -> str:
    """Gives an artifact's blobs their file names, and returns the path of the first."""
    if not artifact.files:
        raise ValueError("the artifact has no files")
    hashes: dict[Path, str] = {}
    for file in artifact.files:
        if hashes.setdefault(inside(folder, file.path), file.sha256) != file.sha256:
            raise ValueError(f"the artifact lists {file.path!r} twice, with different contents")
    if both := hashes.keys() & {parent for path in hashes for parent in path.parents}:
        raise ValueError(f"the artifact lists {min(both).name!r} both as a file and as a folder")
    for index, (path, sha256) in enumerate(hashes.items()):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Neither kind of link will do for external data: ONNX refuses both as unsafe.
        if index == 0 or (artifact.format != "onnx" and not path.name.endswith(".onnx.data")):
            os.link(lease.blob(sha256), path)
        else:
            with path.open("xb") as copy:
                copy.writelines(read_chunks(lease.blob(sha256)))
    return str(inside(folder, artifact.files[0].path))


def write_option_files(lease: HeldLease, files: Mapping[str, pb.File], folder: Path) -> dict[str, str]:
    """Returns the path of each option's file. A file under the key OPTION/ANYTHING goes into that option's folder."""
    return {
        key: write_artifact(lease, pb.Artifact(files=[file]), inside(folder, key.partition("/")[0]))
        for key, file in files.items()
    }
