"""Makes a compression's tables, and the geometry of its chart, for every form of the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep._render import ratios, wording
from lockstep._schema.compression import Compression, Stage
from lockstep._schema.report import Case

Table = list[list[str]]


def _amount(value: int | None) -> str:
    if value is None:
        return ""
    unit, size = next(((unit, size) for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if value >= size), ("", 1))
    return f"{wording.figure(value / size)} {unit}" if unit else f"{value} "


def _score(record: Compression, stage: Stage) -> tuple[str, float | None]:
    """Returns the score's name and value. Without labels, it is how often the class is the baseline's."""
    has_labels = any(one.accuracy and one.accuracy.top1 is not None for one in record.stages)
    title, key = (record.metric, "metric") if record.metric else ("top-1", "top1") if has_labels else ("", "agreement")
    return title or "same top-1", getattr(stage.accuracy, key, None)


def _speed(stage: Stage, cases: Sequence[Case]) -> str:
    """Words the stage's speed against the baseline's, with the caveats of the case that timed the two."""
    if not stage.speed_up:
        return ""
    timed = [case for case in cases if case.results and case.name.endswith(f" on {stage.backend}")]
    caveats = ratios.caveats(timed[0], timed[0].results[-1]) if timed else []
    return ", ".join([ratios.speed(ratios.inverted(stage.speed_up)), *caveats])


def _cells(record: Compression, stage: Stage, cases: Sequence[Case] = ()) -> dict[str, str]:
    title, score = _score(record, stage)
    is_baseline = stage is record.stages[0]
    return {
        title: "" if score is None else f"{score:.6g}" if record.metric else f"{score:.2%}",
        "rel_rms": "NaN" if stage.not_finite else "" if is_baseline else wording.error_figure(stage.rel_rms),
        "MACs": _amount(stage.macs).strip(),
        "size": "" if stage.size_bytes is None else f"{_amount(stage.size_bytes)}B",
        "speed": _speed(stage, cases),
    }


def in_a_line(record: Compression, stage: Stage, cases: Sequence[Case] = ()) -> str:
    cells = {title: cell for title, cell in _cells(record, stage, cases).items() if cell and title != "MACs"}
    return ", ".join(cell if title == "speed" else f"{title} {cell}" for title, cell in cells.items())


def table(record: Compression, cases: Sequence[Case]) -> Table:
    """Returns a header, and a row for each stage."""
    rows = [_cells(record, stage, cases) for stage in record.stages]
    columns = {title: [row[title] for row in rows] for title in next(iter(rows), ())}
    return wording.table("stage", [stage.name for stage in record.stages], columns)


def sensitivity_table(record: Compression, limit: int | None = None) -> Table:
    """Returns a header, and a row for each layer, the most sensitive first."""
    layers = sorted(record.sensitivity, key=lambda layer: -(layer.rel_rms or 0))[:limit]
    rows = [
        [x.name, f"{x.kind} {x.index}", wording.error_figure(x.rel_rms), "integer" if x.quantized else "float"]
        for x in layers
    ]
    samples = max((layer.samples for layer in layers), default=0)
    return [["layer", "index", f"rel_rms alone, on {samples} samples", "now"], *rows]


def channel_table(record: Compression) -> Table:
    rows = [[x.name, str(x.before), str(x.after), f"{x.after / max(x.before, 1):.0%}"] for x in record.channels]
    return [["channels of", "before", "after", "kept"], *rows]


@dataclass(frozen=True)
class Panel:
    """Holds the bar chart of one figure across the stages."""

    title: str
    # Each stage has its bar's length as a percentage, and its figure.
    bars: list[tuple[float, str]]


def panels(record: Compression) -> list[Panel]:
    """Returns a bar chart for each figure. Every bar starts at zero, so accuracy is drawn as what is lost."""
    stages = record.stages
    (title, first), scores = _score(record, stages[0]), [_score(record, stage)[1] for stage in stages]
    cells = [_cells(record, stage) for stage in stages]
    series: dict[str, list[tuple[float | None, str]]] = {}
    if first is not None:
        unit, scale = ("", 1) if record.metric else (", points", 100)
        lost = [None if score is None else (first - score) * scale for score in scores]
        series[f"{title} lost{unit}"] = [(x, "" if x is None else f"{x:.3g}") for x in lost]
    for name, key in (("rel_rms", "rel_rms"), ("MACs", "macs"), ("size", "size_bytes")):
        series[name] = [(getattr(stage, key), row[name]) for stage, row in zip(stages, cells, strict=True)]
    found = []
    for name, values in series.items():
        top = max(max(value or 0 for value, _ in values), 1e-30)
        found.append(Panel(name, [(round(100 * max(value or 0, 0) / top, 1), text) for value, text in values]))
    return found
