"""Writes the commands that follow up on a case."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Finding, of_kind
from lockstep._config.distributions import Distribution
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._config.values import as_list
from lockstep._engines.backends import Backend
from lockstep._models.sources import format_of
from lockstep._runner.scenarios import scenario_of
from lockstep._schema.report import Case
from lockstep._stats.gates import gated

# `locate` and `layers` compare two backends with each other, score neither, and choose their own timing.
_NOT_PASSED_ON = (
    "backends", "expected", "metric", "min_accuracy", "max_drop", "warmup", "iterations", "max_time_s", "max_slowdown",
    "max_memory_rise", "max_load_rise",
)  # fmt: skip
_WITHOUT_OPTIMISER = "unoptimised=onnxruntime:optimize=false"


def _pair(case: Case, labels: Sequence[str]) -> Sequence[str]:
    """Picks two backends that differ, the one nearer the reference first, or else one that ran and one that broke."""
    results = {result.label: result for result in case.results if result.label in labels}
    pairs = [pair.labels for pair in case.agreement if pair.differences and results.keys() >= {*pair.labels}]
    if pairs and case.verdict == "mismatch":
        ordered = (sorted(pair, key=lambda label: not results[label].agrees) for pair in pairs)
        return min(ordered, key=lambda pair: not results[pair[0]].agrees)
    ran = [label for label, result in results.items() if result.status == "ok"]
    broke = [label for label, result in results.items() if result.status in ("crashed", "error")]
    return [ran[0], broke[0]] if ran and broke else []


def _given(backend: Backend, model: str | None = None) -> str:
    """Spells a backend with paths from the current folder, since a suite's paths start from its own."""
    text = backend.text
    for name, path in (
        ("wheel", backend.wheel and backend.wheel.path),
        ("database" if backend.has_database else "records", backend.records),
        ("model", backend.model),
        *backend.files.items(),
    ):
        value = model if model and name == "model" else path
        if (option := backend.option(name)) and option.type == "function":
            value = f"{path}:{backend.options[name].rpartition(':')[2]}"
        text = re.sub(rf"(?<=[:,]{name}=)('[^']*'|[^,]+)", f"'{value}'".replace("\\", "\\\\"), text)
    return text if backend.label.partition("#")[0] == backend.text else f"{backend.label}={text}"


def _against_no_optimiser(case: Case, backends: Mapping[str, Backend]) -> list[str]:
    """Pairs a backend whose optimiser broke with one that has none, for a case in which no other has run."""
    broke = (one.label for one in case.results if one.cause == "optimiser")
    return next(([_WITHOUT_OPTIMISER, _given(backends[label])] for label in broke if label in backends), [])


def _flag_values(value: Any) -> list[str]:
    """Writes an option's value as its flag takes it, once for each time that the flag is given."""
    if isinstance(value, Mapping):
        return [
            one.text if isinstance(one, Distribution) else f"{name}={_flag_values(one)[0]}" if name else str(one)
            for name, one in value.items()
        ]
    if isinstance(value, tuple) and all(isinstance(one, int | float) for one in value):
        return [("x" if isinstance(value[0], int) else ",").join(map(str, value))]
    return [*map(str, as_list(value))]


def command_for(name: str, spec: CaseSpec, pair: Sequence[str], settings: RunSettings) -> list[str]:
    """Returns no command without backends, or for inputs that a command cannot name."""
    if not scenario_of(spec).can_be_cut:
        return []
    if not pair or spec.inputs.draws_one_uniform_set or not all(isinstance(one, Path) for one in spec.inputs.sources):
        return []
    flags: list[tuple[str, ...]] = [("-b", text) for text in pair]
    values = spec.values()
    for key, option in spec.given_options().items():
        if key not in _NOT_PASSED_ON and not option.command:
            is_switch = option.parser.flag_type is bool
            flags += [option.flags[:1]] if is_switch else [(option.flags[0], x) for x in _flag_values(values[key])]
    flags += [("--launcher", settings.launcher)] if settings.launcher else []
    model = f"./{spec.model.source}" if spec.model.source.startswith("-") else spec.model.source
    return ["lockstep", name, model, *(word for pair in flags for word in pair)]


def locate_command(case: Case, spec: CaseSpec, backends: Sequence[Backend], settings: RunSettings) -> list[str]:
    same_model = {backend.label: backend for backend in backends if not backend.model}
    has_onnx = any(result.format == "onnx" for result in case.results if result.status == "ok")
    pair = [_given(same_model[label]) for label in _pair(case, [*same_model])] if has_onnx else []
    faulty = {one.label for one in case.results if one.layer_check and one.layer_check.faults}
    if not pair and faulty and all(result.format == "onnx" for result in case.results if result.status == "ok"):
        # Two files can be told apart only where a layer has failed.
        by_label = {backend.label: backend for backend in backends}
        labels = _pair(case, [*by_label])
        pair = (
            [_given(by_label[label]) for label in labels] if faulty & {*labels} and case.verdict == "mismatch" else []
        )
    if not pair and format_of(spec.model.source) == "onnx":
        pair = _against_no_optimiser(case, same_model)
    return command_for("locate", spec, pair, settings)


def layers_command(case: Case, spec: CaseSpec, backends: Sequence[Backend], settings: RunSettings) -> list[str]:
    """Follows up on a backend that fails --max-slowdown, or that is slower than the first on the same engine."""
    slowdowns = {}
    by_label = {backend.label: backend for backend in backends}
    # A build in an engine's own format cannot be cut up.
    if any(by_label[result.label].model and result.format != "onnx" for result in case.results):
        return []
    failed = of_kind(case.diagnostics, Finding.SLOWDOWN, Finding.SLOWER_THAN_BASELINE)
    for result, first in gated(case.results) if case.results else ():
        if speed := result.vs_baseline or result.vs_reference:
            has_failed = any(result.label in one.backends for one in failed)
            if has_failed or (speed.verdict == "slower" and result.engine == first.engine):
                slowdowns[_given(by_label[first.label]), _given(by_label[result.label])] = (has_failed, speed.ratio)
    # Only a model with an ONNX form is counted, unless it has a mix.
    can_cut = case.flops is not None or (case.mix and any(result.format == "onnx" for result in case.results))
    pair = max(slowdowns, key=slowdowns.__getitem__) if slowdowns and can_cut else ()
    return command_for("layers", spec, pair, settings)


def rerun_command(spec: CaseSpec, models: Mapping[str, str]) -> list[str]:
    """Returns the command that times a saved layer from its own folder. `models` names the other files, by label."""
    pair = [_given(backend, models.get(backend.label)) for backend in spec.backends]
    own = CaseSpec.of("model.onnx", sources=(Path("inputs.npz"),), timing=spec.timing, check=spec.check)
    return command_for("run", own, pair, RunSettings())
