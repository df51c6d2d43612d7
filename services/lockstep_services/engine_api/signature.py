"""A `describe` transform reads the user's hints about a model's inputs, and writes its signature, with this module."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lockstep_services.engine_api.adapter import TransformJob


@dataclass(frozen=True)
class Input:
    """Describes one input of a model."""

    # The name is empty if the user gave a bare array.
    name: str
    # The dtype is empty if only the shape is known.
    dtype: str
    # Each dimension is a size, or the name of a symbolic one.
    dims: list[int | str]
    # The model is tried with these sizes.
    example: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """Holds what the user has said about a model's inputs."""

    inputs: list[Input]
    batch_size: int | None
    # This is the height and width, if the inputs are images.
    image_size: list[int] | None

    @staticmethod
    def of(job: TransformJob, names: Collection[str] = ()) -> "Hints":
        """Reads the hints from a job's options.

        The user's files can be read in two ways. The reading by name holds if it gives only `names`, which are the
        model's parameters.
        """
        given = json.loads(job.options.get("hints", "{}"))
        by_name = given.get("if_named")
        inputs = by_name if by_name and all(one["name"] in names for one in by_name) else given.get("inputs", [])
        return Hints([Input(**one) for one in inputs], given.get("batch_size"), given.get("image_size"))

    def applied_to(self, declared: Input, *, is_alone: bool) -> Input:
        """Returns a declared input with the hinted shape, for a model that takes others than it was saved with."""
        for hint in self.inputs:
            if hint.name == declared.name or (is_alone and not hint.name):
                return Input(declared.name, declared.dtype, hint.dims, hint.example)
        if self.batch_size and declared.dims:
            sizes = [self.batch_size, *declared.example[1:]]
            return Input(declared.name, declared.dtype, [*sizes], sizes)
        return declared


def write_signature(
    job: TransformJob,
    inputs: list[Input],
    outputs: list[str],
    notes: list[str],
    settings: dict[str, str],
    refusal: str = "",
) -> tuple[str, list[Path]]:
    """Writes signature.json, and returns the transform's result.

    `settings` are for the model's artifact. `refusal` says why there is no model.onnx beside the signature.
    """
    signature = {"inputs": [*map(asdict, inputs)], "outputs": outputs, "notes": notes, "refusal": refusal}
    path = job.folder / "signature.json"
    path.write_text(json.dumps({**signature, "settings": settings}), encoding="utf-8")
    return "signature", [path, *sorted(set(job.folder.iterdir()) - {path})]
