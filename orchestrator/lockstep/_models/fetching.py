"""Fetches a case's model, of whatever kind."""

from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec
from lockstep._config.values import FUNCTION_IN_FILE, OPENMMLAB, file_of
from lockstep._engines.backends import Backend, default_backends, on_device, parse_backends
from lockstep._engines.discovery import engines, model_formats
from lockstep._models.exports import is_export
from lockstep._models.hub import fetch_from_hub
from lockstep._models.sources import Source, format_of, generated
from lockstep._runtime.pool import ServicePool


def backends_for(spec: CaseSpec) -> list[Backend]:
    """Returns those that are named. The default is all engines, or those that read a model with no ONNX form."""
    backends = spec.backends or default_backends(spec.timing.device)
    kind = "onnx" if spec.backends else format_of(spec.model.source)
    if kind != "onnx" and not model_formats()[kind].exports_onnx:
        readers = (one for one in backends if one.engine and kind in one.engine.formats and not one.engine.extends)
        backends = tuple(readers) or parse_backends(name for name, one in engines().items() if kind in one.formats)
    return on_device(backends, spec.timing.device)


def fetch_model(spec: CaseSpec, services: ServicePool, progress: Progress) -> Source:
    """Raises Offline, or the BackendFailure of a service that was to read it."""
    kind, (scheme, _, rest) = format_of(spec.model.source), spec.model.source.partition(":")
    if spec.model.source.startswith(OPENMMLAB):
        from lockstep._models.openmmlab import build_from_config

        return build_from_config(spec, backends_for(spec), services)
    if spec.model.weights and not FUNCTION_IN_FILE.fullmatch(spec.model.source):
        raise UsageError("--weights go with a model that is given as file.py:factory or mm:CONFIG.py")
    if scheme == "ops":
        return generated(rest, spec.inputs.shape.sizes)
    if scheme == "hf":
        return fetch_from_hub(rest, services, progress)
    path = file_of(spec.model.source)
    # Hugging Face's layout keeps the ONNX file one folder down.
    folders = [path.parent, path.absolute().parents[1]] if path.absolute().parent.name == "onnx" else [path.parent]
    if kind == "onnx":
        return Source(path, folders=folders, is_exported=is_export(path.parent))
    from lockstep._models.native import load_native

    model, notes = load_native(spec, kind, backends_for(spec), services)
    return Source(path, model=model, folders=folders, notes=notes, is_exported=bool(model.files))
