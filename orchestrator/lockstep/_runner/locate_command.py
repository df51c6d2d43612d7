"""The `locate` command that follows up on a case."""

import re
from collections.abc import Sequence
from pathlib import Path

from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import Backend
from lockstep._schema.report import Case


def _pair(case: Case, labels: Sequence[str]) -> Sequence[str]:
    """Two that differ, with one that agrees with the reference first; or else one that ran and one that broke."""
    results = {result.label: result for result in case.results if result.label in labels}
    pairs = [pair.labels for pair in case.agreement if pair.agrees is False and results.keys() >= {*pair.labels}]
    if pairs and case.verdict == "mismatch":
        ordered = (sorted(pair, key=lambda label: not results[label].agrees) for pair in pairs)
        return min(ordered, key=lambda pair: not results[pair[0]].agrees)
    ran = [label for label, result in results.items() if result.status == "ok"]
    broke = [label for label, result in results.items() if result.status in ("crashed", "error")]
    return [ran[0], broke[0]] if ran and broke else []


def _given(backend: Backend) -> str:
    """A suite's paths start from its own folder, and a command's from the current one."""
    text = backend.text
    for name, path in (
        ("wheel", backend.wheel and backend.wheel.path),
        ("records", backend.records),
        *backend.files.items(),
    ):
        text = re.sub(rf"(?<=[:,]{name}=)('[^']*'|[^,]+)", f"'{path}'".replace("\\", "\\\\"), text)
    return text if backend.label.partition("#")[0] == backend.text else f"{backend.label}={text}"


def locate_command(case: Case, spec: CaseSpec, backends: Sequence[Backend], launcher: str | None) -> list[str]:
    same_model = {backend.label: backend for backend in backends if not backend.model}
    # It takes ONNX, and inputs that a command can name.
    is_nameable = spec.habits != "megengine" and all(isinstance(one, Path) for one in spec.inputs)
    if (
        not is_nameable
        or not (pair := _pair(case, [*same_model]))
        or all(r.format != "onnx" for r in case.results if r.status == "ok")
    ):
        return []
    flags: list[tuple[str, object]] = [("-b", _given(same_model[label])) for label in pair]
    images = spec.images
    flags += [("--weights", spec.weights), *(("--output-name", name) for name in spec.output_names)]
    flags += [*(("--inputs", path) for path in spec.inputs), ("--labels", spec.labels), ("--classes", spec.classes)]
    flags += [("--tokenizer", spec.tokenizer), ("--encoding", spec.encoding)]
    flags += [*(("--rng", one.text) for one in spec.distributions.values())]
    flags += [
        (flag, "x".join(map(str, sizes or ())))
        for flag, sizes in (("--resize", images.resize), ("--crop", images.crop))
    ]
    flags += [
        (flag, ",".join(map(str, values or ()))) for flag, values in (("--mean", images.mean), ("--std", images.std))
    ]
    flags += [("--white", images.white), ("--channel-order", images.channel_order)]
    flags += [("--seed", spec.seed), ("--batch-size", spec.shape.batch_size)]
    flags += [("--shape", f"{name}={'x'.join(map(str, shape))}") for name, shape in spec.shape.shapes.items()]
    flags += [("--dim", f"{name}={size}") for name, size in spec.shape.dims.items()]
    flags += [("--tolerance", f"{name}={value}" if name else str(value)) for name, value in spec.tolerances.items()]
    flags += [("--unordered", name) for name in spec.unordered]
    flags += [("--threads", spec.threads), ("--device", spec.device != "cpu" and spec.device), ("--launcher", launcher)]
    model = f"./{spec.model}" if spec.model.startswith("-") else spec.model
    return ["lockstep", "locate", model, *(word for flag, value in flags if value for word in (flag, str(value)))]
