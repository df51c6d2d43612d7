"""Describes a search: which graphs are drawn, and what they run on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from lockstep import __version__
from lockstep._base.cache import fingerprint
from lockstep._base.errors import UsageError, choices
from lockstep._base.progress import Progress
from lockstep._base.text import listed
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import on_device, parse_backends
from lockstep._fuzz.focus import Focus
from lockstep._fuzz.generator import NoGraph, generate
from lockstep._fuzz.likeness import focus_like
from lockstep._fuzz.schemas import operators
from lockstep._models.case_files import CaseFiles
from lockstep._models.fetching import fetch_model
from lockstep._onnx.model import load_model
from lockstep._runtime.pool import ServicePool

# These two start and compile fastest.
_DEFAULT_BACKENDS = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class Plan:
    # This holds the backends, with their threads and their device.
    spec: CaseSpec
    settings: RunSettings
    focus: Focus
    # With this, each backend after the first gets the graphs in their rewritten form.
    rewrites: bool = False

    @property
    def seed(self) -> int:
        return self.spec.inputs.seed

    def key(self) -> str:
        """Hashes all that a resumed search must have in common with the one that it goes on with."""
        backends = [(one.label, one.text, one.version) for one in self.spec.backends]
        files = sorted(CaseFiles().of(self.spec).values())
        focus = replace(self.focus, operators=frozenset()), sorted(self.focus.operators)
        versions = __version__, onnx.__version__, np.__version__
        return fingerprint(
            versions, self.seed, backends, files, repr(focus), self.rewrites, repr(self.spec.timing.device)
        )


def _named_operators(texts: Sequence[str]) -> frozenset[str]:
    known = {name.lower(): name for opset in {*Focus().opsets} for name in operators(opset)}
    names = [name.strip() for text in texts for name in text.split(",")]
    for name in (name for name in names if name.lower() not in known):
        raise UsageError(f"--operator {name}: it cannot be generated: {choices(name.title(), sorted(known.values()))}")
    return frozenset(known[name.lower()] for name in names)


def _like(model: str, settings: RunSettings, progress: Progress) -> Focus:
    # Downloading or exporting a model may take longer than a graph is allowed.
    services = ServicePool(settings.updated(timeout_s=RunSettings().timeout_s), progress)
    try:
        source = fetch_model(CaseSpec.of(model), services, progress)
    finally:
        services.close()
    loaded = source.model or load_model(source.path)
    if not loaded.files:
        raise UsageError(f"--like {model}: it has no ONNX form: {loaded.refusal}")
    focus, left_out = focus_like(loaded.graph)
    if not focus.hints:
        raise UsageError(f"--like {model}: none of its operators can be generated")
    return replace(focus, left_out=left_out)


def make_plan(request: Request, like: str | None, named: Sequence[str], progress: Progress, *, rewrites: bool) -> Plan:
    spec, settings = request.applied_to(CaseSpec()), request.settings
    backends = tuple(on_device(spec.backends or parse_backends(_DEFAULT_BACKENDS), spec.timing.device))
    if len(backends) < 2:
        raise UsageError("fuzz compares backends: name at least two with -b")
    if any(backend.model or backend.trials or backend.writes for backend in backends):
        raise UsageError(
            "fuzz brings its own models and tunes nothing: drop the options for models, trials and files to write"
        )
    if len({one.text for one in backends if not one.engine}) < sum(not one.engine for one in backends):
        raise UsageError("fuzz needs a service for each backend: name each address once")
    if like and named:
        raise UsageError("--like takes its operators from the model: drop --operator")
    focus = _like(like, settings, progress) if like else Focus(_named_operators(named))
    plan = Plan(spec.updated(backends=backends), settings, focus, rewrites)
    try:
        with warnings.catch_warnings(action="ignore"):
            generate(plan.seed, 0, focus)
    except NoGraph:
        raise UsageError(f"no valid graph can be generated of {like or listed(sorted(focus.operators))}") from None
    return plan
