"""Describes a compiled library, for the cache and for the report. This needs no TVM."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lockstep_services.engine_api import Build, Job, Unsupported
from lockstep_services.engines.tvm.budget import Budget


@dataclass
class Library:
    """Describes a compiled library in the cache."""

    folder: str
    # TVM renames tensors, so they are matched by position.
    inputs: list[str]
    outputs: list[str]
    # This says where the schedules of its loops come from, unless a pipeline of TVM's or the user's has chosen them.
    schedules: str = ""
    notes: list[str] = field(default_factory=list)
    has_integer_kernels: bool = False
    fallbacks: list[str] = field(default_factory=list)
    # This is true if the sizes in which the job's requests differ have stayed symbolic.
    free_sizes: bool = False
    # This is `bf16` if its products round their operands to that.
    precision: str = ""

    @classmethod
    def read(cls, folder: Path) -> "Library":
        return cls(**json.loads((folder / "library.json").read_text()))

    def write(self, folder: Path) -> None:
        (folder / "library.json").write_text(json.dumps(asdict(self)))

    def build(self, job: Job, target: str, mcpu: str, *, cached: bool) -> Build:
        options: dict[str, bool | int | str] = {**job.options, "stock": job.flag("stock"), "target": target}
        options |= {name: value for name, value in (("mcpu", mcpu), ("precision", self.precision)) if value}
        return Build(
            options,
            cached,
            notes=self.notes,
            schedules=self.schedules,
            fallbacks=self.fallbacks,
            simulates_int8=not self.has_integer_kernels,
            free_sizes=self.free_sizes,
        )

    def export(self, path: Path, folder: Path) -> dict[str, object]:
        shutil.copyfile(path, folder / path.name)
        settings: dict[str, object] = {"library": path.name, "inputs": self.inputs, "outputs": self.outputs}
        return settings | ({"precision": self.precision} if self.precision else {})


def given_library(job: Job) -> tuple[Path, Library]:
    """Returns the library that is the job's model, or that lies in the export which is."""
    if job.records or Budget.of(job).total(1) or "pipeline" in job.options:
        raise Unsupported("a compiled library cannot be tuned, and takes no pipeline")
    saved = json.loads(job.model.read_text(encoding="utf-8")) if job.format == "export" else {}
    path = job.model.with_name(saved.get("library", job.model.name))
    library = Library("", json.loads(job.settings["inputs"]), json.loads(job.settings["outputs"]))
    library.free_sizes, library.precision = bool(saved.get("free_axes")), saved.get("precision", "")
    if job.options.get("precision", library.precision).replace("f32", "") != library.precision:
        raise Unsupported("a compiled library keeps the precision that it was compiled with")
    library.notes.append("it runs the library as it was compiled, whatever options that had")
    return path, library
