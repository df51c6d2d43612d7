"""The engines that exist, read from each one's `engine.toml` without importing it."""

import functools
import importlib.util
import os
import re
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lockstep._errors import UsageError, choices


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Option(_Table):
    help: str
    # A `file` is sent to the service. An output is what the engine writes once it has been timed.
    type: Literal["flag", "integer", "text", "address", "file", "output-file", "output-folder"] = "flag"
    choices: tuple[str, ...] = ()
    # Other options: one of the first must be given with it, and none of the second.
    needs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    # It needs this machine's network or tools, which a container does not have.
    on_host: bool = False


class Pins(_Table):
    # A pin that ends in `; linux-64`, or another of conda's platforms, applies there alone.
    conda: tuple[str, ...] = ()
    # Complete: they are installed without their dependencies.
    pip: tuple[str, ...] = ()


class Untested(Pins):
    """For a release without pins, a wheel or an image. `pip` is the converter, which is the same for all."""

    # Installed where the release has one that goes with it.
    optional: tuple[str, ...] = ()
    # Dependencies that something in `pip` stands in for.
    omit: tuple[str, ...] = ()


class Gpu(_Table):
    """The environment for --device cuda, which is resolved like an untested release's."""

    # If it is another than the engine's.
    package: str | None = None
    requires: tuple[str, ...] = ()


class Engine(Pins):
    name: str
    folder: Path
    summary: str
    # Its place in a run that names no backends. Engines without one run only when named.
    order: int | None = None
    # On PyPI, and in the environment's metadata.
    package: str
    # If it is installed from conda-forge instead.
    conda_package: str | None = None
    version: str
    # As conda names them; empty for all.
    platforms: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    # The formats of model that it reads besides ONNX. It has the transform `describe` for them.
    formats: tuple[str, ...] = ()
    # False for a tool that has only transforms.
    runs_models: bool = True
    # Tested releases, with what each adds to the pins above.
    releases: dict[str, Pins] = {}
    untested: Untested = Untested()
    # None where the usual environment serves a GPU too.
    gpu: Gpu | None = None
    # It has the options `trials` and `records`, and the orchestrator keeps its records.
    tunes: bool = False
    options: dict[str, Option] = {}

    @model_validator(mode="after")
    def _check_references(self) -> "Engine":
        if not any(re.match(r"python\b", spec) for spec in self.conda):
            raise ValueError('conda must pin Python, as in conda = ["python=3.12"]')
        for name, option in self.options.items():
            if unknown := {*option.needs, *option.excludes} - self.options.keys():
                raise ValueError(f"the option {name} refers to {min(unknown)}, which is no option")
        return self


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin, f"{name} ships with lockstep"
    return Path(spec.origin).parent


def _read(manifest: Path) -> Engine:
    try:
        table = tomllib.loads(manifest.read_text(encoding="utf-8-sig"))
        if derived := table.keys() & {"name", "folder"}:
            raise ValueError(f"drop the key {min(derived)}, which comes from the file's folder")
        return Engine.model_validate({**table, "name": manifest.parent.name, "folder": manifest.parent.absolute()})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(": ".join([str(manifest), *map(str, first["loc"]), first["msg"]])) from error
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{manifest}: {error}") from error


@functools.cache
def engines_and_tools() -> dict[str, Engine]:
    extra = filter(None, os.environ.get("LOCKSTEP_ENGINE_PATH", "").split(os.pathsep))
    folders = [package_folder("lockstep_services") / "engines", *map(Path, extra)]
    found = [_read(manifest) for folder in folders for manifest in sorted(folder.glob("*/engine.toml"))]
    return {engine.name: engine for engine in sorted(found, key=lambda e: (e.order is None, e.order))}


def engines() -> dict[str, Engine]:
    return {name: engine for name, engine in engines_and_tools().items() if engine.runs_models}


def engine_named(name: str) -> Engine:
    if name not in engines():
        raise UsageError(f"unknown engine {name!r}: {choices(name, engines())}")
    return engines()[name]
