"""Parses backends: `[LABEL=]ENGINE[@VERSION][:OPTION[=VALUE],...]` or `[LABEL=]grpc[s]://HOST:PORT`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.cache import fingerprint
from lockstep._base.errors import UsageError, choices
from lockstep._base.files import first_bytes, given_path
from lockstep._base.python_files import with_imports
from lockstep._engines.discovery import engine_named, engines
from lockstep._engines.wheels import Wheel, engine_in, read_wheel
from lockstep_common.gpus import gpus
from lockstep_common.manifest import EngineManifest, EngineOption

_LABEL = re.compile(r"([^=:]+)=")
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})")
_ENGINE = re.compile(r"([\w-]+)(?:@([\w.+!-]+))?(?::(.+))?", re.DOTALL)
_OPTION = re.compile(r"([\w.-]+)(?:=(?:'([^']*)'|([^,']+)))?(?:,(?=.)|$)")
_FLAG_VALUES = {"true": "true", "on": "true", "1": "true", "false": "false", "off": "false", "0": "false"}
_MOST_TASKS = 1000
# Every engine has these. They concern the orchestrator, and never reach the service.
COMMON_OPTIONS = {
    "model": "Another form of the model: an ONNX file, a file in the engine's own format, or an export.",
    "wheel": "Your own build of the engine, or of a package that adds it to Lockstep, as a wheel file.",
    "image": "Your own build of the engine, as a Docker image whose python3 imports it.",
}


def _trial_options(engine: EngineManifest) -> dict[str, int]:
    """Returns the options that ask for trials, each with the most trials that one of its units can mean."""
    tuning = engine.tuning
    return {tuning.trials: 1} | ({tuning.task_trials: _MOST_TASKS} if tuning.task_trials else {}) if tuning else {}


def _most_trials(engine: EngineManifest, options: Mapping[str, str]) -> int:
    return sum(int(options.get(name, 0)) * each for name, each in _trial_options(engine).items())


@dataclass(frozen=True)
class Recorded:
    """Holds what an earlier report says of a backend that is set up again."""

    packages: Mapping[str, str]
    image_id: str | None
    code_sha256: str | None
    model_sha256: str | None
    model_commit: str | None


@dataclass(frozen=True)
class Backend:
    label: str
    # This is what the user wrote, without the label.
    text: str
    # This is None for a service that already runs at `text`.
    engine: EngineManifest | None = None
    version: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    model: Path | None = None
    wheel: Wheel | None = None
    image: str | None = None
    # This holds its tuning results. It is the folder of a MetaSchedule database, or else a file.
    records: Path | None = None
    has_database: bool = False
    gpu: bool = False
    # These are keyed by option: the files that it is sent, and the places for what it writes.
    files: Mapping[str, Path] = field(default_factory=dict)
    writes: Mapping[str, Path] = field(default_factory=dict)
    # `engine` comes from this wheel, which holds an adapter and no build of the engine itself.
    adapter_wheel: Wheel | None = None
    # This is set if it stands for a backend of an earlier report.
    recorded: Recorded | None = None

    @property
    def needs_host(self) -> bool:
        return any(option.on_host for option in map(self.option, self.options) if option)

    def option(self, name: str) -> EngineOption | None:
        return self.engine.option(name) if self.engine else None

    @property
    def trials(self) -> int:
        """Returns how many tuning trials it may run at most."""
        return _most_trials(self.engine, self.options) if self.engine else 0

    def without_tuning(self) -> "Backend":
        """Returns the backend that uses its tuning records and adds none."""
        names = _trial_options(self.engine) if self.engine else {}
        return replace(self, options={name: "0" if name in names else value for name, value in self.options.items()})

    @property
    def is_default_release(self) -> bool:
        """Says whether it is its engine's default release as published, for the CPU or for a GPU."""
        return bool(self.engine and self.version == self.engine.version and not (self.wheel or self.image))

    @property
    def is_pinned(self) -> bool:
        """Says whether it is its engine's default release, in the environment that the manifest pins."""
        return self.is_default_release and self.is_tested

    @property
    def is_tested(self) -> bool:
        """Says whether it is a release that has pins."""
        if not self.engine or self.wheel or (self.gpu and self.engine.gpu):
            return False
        return self.version in (self.engine.version, *self.engine.releases)


def _split_options(text: str, engine: EngineManifest) -> dict[str, str | None]:
    options: dict[str, str | None] = {}
    position = 0
    while position < len(text):
        match = _OPTION.match(text, position)
        if not match:
            raise UsageError(f"cannot read {text[position:]!r} as OPTION[=VALUE],...")
        # MegEngine's own tool has enable- before its flags.
        name = short if (short := match[1].removeprefix("enable-")) in engine.options else match[1]
        if name in options:
            raise UsageError(f"the option {name!r} is given twice")
        options[name] = match[2] if match[2] is not None else match[3]
        position = match.end()
    return options


def _option_value(engine: EngineManifest, name: str, value: str | None) -> str:
    option = engine.option(name)
    if not option and name not in COMMON_OPTIONS:
        raise UsageError(f"{engine.name} has no option {name!r}: {choices(name, [*engine.options, *COMMON_OPTIONS])}")
    kind = option.type if option else "text"
    if kind == "flag":
        if value is not None and value.lower() not in _FLAG_VALUES:
            raise UsageError(f"the option {name} is true or false, not {value!r}")
        return "true" if value is None else _FLAG_VALUES[value.lower()]
    if not value or (kind == "integer" and not re.fullmatch("[0-9]+", value)):
        raise UsageError(f"the option {name} needs {'a whole number' if kind == 'integer' else 'a value'}: {name}=...")
    if kind == "address" and not _is_address(value):
        raise UsageError(f"the option {name} is HOST:PORT, not {value!r}")
    if option and (known := option.choices) and value not in known:
        raise UsageError(f"there is no {name} {value!r}: {choices(value, known)}")
    return value


def _is_address(text: str) -> bool:
    address = _ADDRESS.fullmatch(text)
    return bool(address and 0 < int(address[2]) < 65536)


def _check_together(engine: EngineManifest, options: Mapping[str, str]) -> None:
    given = [name for name, value in options.items() if value != "false" and name in engine.options]
    for name in given:
        needs, excludes = engine.options[name].needs, engine.options[name].excludes
        if needs and not set(needs) & set(given):
            raise UsageError(f"the option {name} needs {' or '.join(needs)}")
        if clash := next((other for other in excludes if other in given), None):
            raise UsageError(f"the options {name} and {clash} do not go together")


def _with_tuning_store(backend: Backend, folder: Path) -> Backend:
    """Moves the place of its tuning results out of its options, since the orchestrator keeps them."""
    engine, options = backend.engine, backend.options
    if not (
        engine and (tuning := engine.tuning) and (backend.trials or options.keys() & {tuning.records, tuning.database})
    ):
        return backend
    from lockstep._engines.tuning_store import store_for

    own_build = backend.wheel.sha256 if backend.wheel else backend.image
    build = f"own-{fingerprint(own_build)}" if own_build else backend.version
    path = store_for(engine, options, folder, build=build, tunes=bool(backend.trials), is_own_build=bool(own_build))
    kept = {name: value for name, value in options.items() if name not in (tuning.records, tuning.database)}
    return replace(
        backend, options=kept, records=path, has_database=bool(tuning.database) and tuning.records not in options
    )


def _parse(given: str, folder: Path) -> Backend:
    if "\0" in given:
        raise UsageError("it holds a NUL character")
    labelled = _LABEL.match(given)
    text = given[labelled.end() :] if labelled else given
    label = labelled[1] if labelled else text
    if "://" in text.partition("=")[0]:
        scheme, _, address = text.partition("://")
        if scheme not in ("grpc", "grpcs") or not _is_address(address):
            raise UsageError("an address is grpc://HOST:PORT or grpcs://HOST:PORT")
        return Backend(label, text)
    parts = _ENGINE.fullmatch(text)
    if not parts:
        raise UsageError("a backend is [LABEL=]ENGINE[@VERSION][:OPTION[=VALUE],...]")
    paths = (x[2] or x[3] for x in _OPTION.finditer(parts[3] or "") if x[1] == "wheel" and (x[2] or x[3]))
    wheel = next((read_wheel(given_path(path, folder)) for path in paths), None)
    added = wheel and engine_in(wheel, parts[1])
    engine = added or engine_named(parts[1])
    if wheel and not added and {engine.family, engine.package}.isdisjoint(wheel.packages):
        raise UsageError(f"{wheel.path} holds {wheel.name}, not {engine.name}")
    adapter_wheel, wheel = (wheel, None) if added else (None, wheel)
    options = {
        name: _option_value(engine, name, value) for name, value in _split_options(parts[3] or "", engine).items()
    }
    if sum(map(bool, (parts[2], options.get("wheel"), options.get("image")))) > 1:
        raise UsageError("a version, a wheel and an image each say which build to run: give one")
    _check_together(engine, options)
    files = {name: given_path(options.pop(name), folder) for name in ("model", "wheel") if name in options}
    image = options.pop("image", None)
    version = wheel.version if wheel else "" if image else parts[2] or engine.version
    backend = Backend(label, text, engine, version, options, files.get("model"), wheel, image)
    backend = _with_tuning_store(replace(backend, adapter_wheel=adapter_wheel), folder)
    return with_paths(backend, {name: given_path(value, folder) for name, value in backend.options.items()})


def with_paths(backend: Backend, paths: Mapping[str, Path]) -> Backend:
    """Takes those of `paths` whose option is for a file. The service learns only their names."""
    kinds = {name: option.type if (option := backend.option(name)) else "" for name in paths}
    files = {name: path for name, path in paths.items() if kinds[name] == "file"}
    functions = {name: path for name, path in paths.items() if kinds[name] == "function" and ".py" in path.name}
    writes = {name: path for name, path in paths.items() if kinds[name].startswith("output")}
    for name, path in files.items():
        first_bytes(path, f"the {name}")
    for name, path in writes.items():
        if (path.is_file() if kinds[name] == "output-folder" else path.is_dir()) or not path.absolute().parent.is_dir():
            raise UsageError(f"{name} cannot write the {kinds[name].removeprefix('output-')} {path}")
    options = {**backend.options, **{name: path.absolute().name for name, path in (files | writes | functions).items()}}
    for name, path in functions.items():
        file, _, function = path.name.rpartition(":")
        if not file or not function.isidentifier():
            raise UsageError(f"name the function too, as {name}=FILE.py:FUNCTION")
        files[name] = path.with_name(file)
        with_imports(files[name])
    return replace(backend, options=options, files={**backend.files, **files}, writes={**backend.writes, **writes})


def parse_backend(given: str, folder: Path = Path()) -> Backend:
    """Parses one backend. Relative paths in its options start from `folder`."""
    try:
        return _parse(given, folder)
    except UsageError as error:
        raise UsageError(f"backend {given!r}: {error}") from None


def parse_backends(texts: Iterable[str], folder: Path = Path()) -> tuple[Backend, ...]:
    backends: dict[str, Backend] = {}
    for backend in (parse_backend(text, folder) for text in texts):
        label, count = backend.label, 1
        while label in backends:
            count += 1
            label = f"{backend.label}#{count}"
        backends[label] = replace(backend, label=label)
    return tuple(backends.values())


def _is_default(engine: EngineManifest, device: str) -> bool:
    # Where an engine of Lockstep's own cannot run, the one that it extends stands for both.
    if engine.order is None or (engine.extends and device not in engine.devices):
        return False
    # An engine that has no code for the GPUs here would leave every run incomplete.
    present = gpus() if device == "cuda" else []
    return not (engine.cuda and present and all(engine.cuda.needs_jit(gpu) for gpu in present))


def default_backends(device: str = "cpu") -> tuple[Backend, ...]:
    return parse_backends(name for name, engine in engines().items() if _is_default(engine, device.partition(":")[0]))


def on_device(backends: Iterable[Backend], device: str) -> list[Backend]:
    return [replace(backend, gpu=device != "cpu") for backend in backends]
