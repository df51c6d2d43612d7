"""Parses an engine's `engine.toml`, for both the orchestrator and the server."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from lockstep_common.gpus import Gpu


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class EngineOption(_Table, frozen=True):
    """Describes one option that `-b ENGINE:OPTION` can set."""

    help: str
    # A `file` is sent to the service. So is that of a `function`, which is FILE.py:NAME or a plain name.
    # An output is what the engine writes once it has been timed.
    type: Literal["flag", "integer", "text", "address", "file", "function", "output-file", "output-folder"] = "flag"
    choices: tuple[str, ...] = ()
    # At least one of the options in `needs` must be given with this one, and none of those in `excludes`.
    needs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    # The option needs this machine's network or tools, which a container does not have.
    on_host: bool = False


class ModelFormat(_Table, frozen=True):
    """Describes a model format besides ONNX, and how its files are recognised.

    The engine has a `describe` transform for it.
    """

    # Messages call such a model by this title, as in "a MegEngine graph".
    title: str = ""
    # A file is in this format if it has one of the suffixes, starts with `magic`, or is a zip with one of the members.
    suffixes: tuple[str, ...] = ()
    magic: str = ""
    members: tuple[str, ...] = ()
    # The model is given as file.py:function.
    is_factory: bool = False
    # These files are sent along if they lie beside the model. A bare suffix means the model's name with that suffix.
    companions: tuple[str, ...] = ()
    # `describe` also exports the model to ONNX, so that every engine can run it.
    exports_onnx: bool = False
    # `describe` takes the names of the tensors that are to be the outputs.
    picks_outputs: bool = False

    def companions_of(self, model: Path) -> list[Path]:
        beside = (model.with_suffix(one) if one.startswith(".") else model.with_name(one) for one in self.companions)
        return [*filter(Path.is_file, beside)]


class Tuning(_Table, frozen=True):
    """Names the options of an engine that tunes. The orchestrator keeps its records."""

    trials: str
    records: str
    # This option gives each task a number of trials, where `trials` is for all of them together.
    task_trials: str | None = None
    # This option names the folder of a MetaSchedule database, which then takes the place of Lockstep's records.
    database: str | None = None


class Variables(_Table, frozen=True):
    """Declares the environment variables of an engine's workers. Inherited and blocked names may hold `*`."""

    # These pass from the user's environment, besides those that pass for every engine.
    inherited: tuple[str, ...] = ()
    # These do not pass even from a user's own image, since they would change the engine's threads.
    blocked: tuple[str, ...] = ()
    # These are set before the worker starts.
    fixed: dict[str, str] = {}


class Pins(_Table, frozen=True):
    """Lists the packages of an environment."""

    # A pin that ends in `; linux-64`, or another of conda's platforms, applies there alone.
    conda: tuple[str, ...] = ()
    # This list must be complete, since the packages are installed without their dependencies.
    pip: tuple[str, ...] = ()


class UntestedPins(Pins, frozen=True):
    """Lists the packages that are added to a release without pins, a wheel or an image. `pip` holds the converter."""

    # These are installed where the release has a version that goes with it.
    optional: tuple[str, ...] = ()
    # These dependencies are left out, because something in `pip` stands in for them.
    omit: tuple[str, ...] = ()


class GpuPackages(_Table, frozen=True):
    """Describes the environment for --device cuda, which is resolved like that of an untested release."""

    # This is set where the GPU build is another package than the engine's.
    package: str | None = None
    requires: tuple[str, ...] = ()
    # A release that fits one of these specifiers, such as "<1.21", needs the first such list in place of `requires`.
    older: dict[str, tuple[str, ...]] = {}


class CudaNeeds(_Table, frozen=True):
    """Says which drivers and GPUs the pinned release runs on. Generations are compute capabilities, such as 7.5."""

    version: float
    # This is the first release of NVIDIA's driver for that version of CUDA.
    driver: int
    oldest_gpu: float
    # For a later GPU it has no machine code, and the driver must compile its kernels first.
    newest_gpu: float | None = None

    def needs_jit(self, gpu: Gpu) -> bool:
        return self.newest_gpu is not None and gpu.capability > self.newest_gpu


class EngineManifest(Pins, frozen=True, kw_only=True):
    """Holds all that Lockstep knows about an engine without importing it."""

    name: str
    folder: Path
    summary: str
    # An engine that Lockstep builds on top of another names that one, and has whatever keys it does not set itself.
    extends: str | None = None
    # This is its place in a run that names no backends. An engine without one runs only when it is named.
    order: int | None = None
    # This is its name on PyPI, and `conda_package` is its name on conda-forge if it is installed from there.
    package: str
    conda_package: str | None = None
    version: str
    # It has builds for these of conda's platforms, or for all if none is listed.
    platforms: tuple[str, ...] = ()
    devices: tuple[Literal["cpu", "cuda"], ...] = ("cpu", "cuda")
    transforms: tuple[str, ...] = ()
    formats: dict[str, ModelFormat] = {}
    variables: Variables = Variables()
    # A template imports these modules once, and forks the workers for the CPU. A leading dot means the engine's folder.
    # Their import must start no thread, and may read only those variables that follow from the number of threads.
    preload: tuple[str, ...] = ()
    # An engine whose compiler is no part of a deployment lists its modules here. It then compiles in another worker.
    compiler_preload: tuple[str, ...] = ()
    # This is false for a tool, which has only transforms.
    runs_models: bool = True
    # Each tested release adds its own pins to the ones above.
    releases: dict[str, Pins] = {}
    untested: UntestedPins = UntestedPins()
    # This is None where the usual environment serves a GPU too.
    gpu: GpuPackages | None = None
    cuda: CudaNeeds | None = None
    tuning: Tuning | None = None
    # It compiles for one shape, so it is never asked to keep a size symbolic.
    fixed_shapes: bool = False
    # It keeps running sums of float16 values in float16, which the layer check allows for.
    sums_in_half: bool = False
    # With these options it runs every node as written, which lets it measure a model's rounding for all engines.
    plain_options: dict[str, str] | None = None
    # A name that ends in `.*` stands for all that start so.
    options: dict[str, EngineOption] = {}

    @property
    def family(self) -> str:
        """Names the engine whose code it runs, and whose faults it therefore shares."""
        return self.extends or self.name

    @property
    def source_folders(self) -> dict[str, Path]:
        """Returns the folders of its code, by the names under which a worker imports them."""
        base = {self.extends: self.folder.with_name(self.extends)} if self.extends else {}
        return {self.name.replace("-", "_"): self.folder, **base}

    def option(self, name: str) -> EngineOption | None:
        prefix, dot, key = name.partition(".")
        return self.options.get(f"{prefix}.*" if dot and key else name)

    def __post_init__(self) -> None:
        if not any(re.match(r"python\b", spec) for spec in self.conda):
            raise ValueError('conda must pin Python, as in conda = ["python=3.12"]')
        named = {name for option in self.options.values() for name in (*option.needs, *option.excludes)}
        named |= {*filter(None, msgspec.structs.astuple(self.tuning))} if self.tuning else set()
        if unknown := named - self.options.keys():
            raise ValueError(f"it refers to the option {min(unknown)}, which it does not define")


def _table(folder: Path) -> dict[str, Any]:
    table: dict[str, Any] = msgspec.toml.decode((folder / "engine.toml").read_text(encoding="utf-8-sig"))
    if "extends" not in table:
        return table
    base = _table(folder.with_name(table["extends"]))
    shared = {name: base["options"][name] for name in table.pop("shared_options", ())}
    return base | table | {"options": table.get("options", {}) | shared}


def read_manifest(folder: Path, name: str) -> EngineManifest:
    """Reads the manifest of the engine `name` from its folder. Raises ValueError with the file's name and the cause."""
    path = folder / "engine.toml"
    try:
        table = _table(folder)
        if derived := table.keys() & {"name", "folder"}:
            raise ValueError(f"drop the key {min(derived)}, which comes from where the file lies")
        table |= {"name": name, "folder": folder.absolute()}
        return msgspec.convert(table, EngineManifest, dec_hook=lambda _, value: value)
    except (OSError, ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
        raise ValueError(f"{path}: {error}") from error
