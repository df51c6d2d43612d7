"""Renders the report as Markdown and CSV. Names come from models, and stay text in each."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence

from lockstep._base.text import one_line
from lockstep._render import conclusion, costs, layers, overview, ratios, remarks, scenarios, stages, wording
from lockstep._render.headlines import headline, overall
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Report, Result


def _escaped(text: str) -> str:
    text = re.sub(r"([\\`*\[\]|#~$!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An invisible comment keeps an address from becoming a link, and a name from calling on a person.
    return re.sub(r"((?<!\w)@|:(?=//)|\bwww(?=\.))", r"\1<!-- -->", text)


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _markdown_grid(rows: Sequence[Sequence[str]], rule: Sequence[str]) -> list[str]:
    """Returns a table in which the first row is the header. `rule` aligns each column."""
    return [*(_markdown_row([*map(_escaped, row)]) for row in (rows[0], rule, *rows[1:])), ""]


def markdown_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    grid = _markdown_grid([header, *rows], ["---"] * len(header)) if rows else []
    return [f"### {_escaped(title)}", "", *grid]


def _markdown_figures(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table in which the first column names the rows, and the others hold figures."""
    return _markdown_grid(rows, ["---", *["---:"] * (len(rows[0]) - 1)]) if rows else []


def _markdown_remarks(found: Sequence[remarks.Remark]) -> Iterator[str]:
    return (f"- {remark.kind.title()}: {_escaped(str(remark))}" for remark in found)


def _markdown_cell(cell: overview.Cell) -> str:
    time = f"**{cell.time}**" if cell.is_fastest else cell.time
    problem = "**differs**" if cell.problem == "differs" else cell.problem
    return ", ".join(filter(None, [time, _escaped(cell.speed), cell.caveats, problem]))


def _markdown_overview(report: Report) -> Iterator[str]:
    header = ["case", "verdict", *map(_escaped, overview.labels(report))]
    yield from (_markdown_row(header), _markdown_row(["---"] * len(header)))
    for row in overview.rows(report):
        yield _markdown_row([_escaped(row.case.name), _escaped(row.verdict), *map(_markdown_cell, row.cells)])
    yield from ("", overview.CAPTION, "")


def _markdown_case(case: Case, own: Sequence[remarks.Remark], sentence: str) -> Iterator[str]:
    yield from (f"### {_escaped(case.name)}: {_escaped(wording.standing(case))}", "")
    if case.results:
        yield from (f"Setting: {_escaped(scenarios.setting(case))}", "")
        yield from (costs.work(case), "") if case.bytes else ()
        yield _markdown_row(["backend", "version", scenarios.main_title(case), ratios.TITLE, "rel_rms", "outputs"])
        yield _markdown_row(["---", "---", "---:", "---", "---:", "---"])
    for result in case.results:
        speed = ratios.with_caveats(case, result, result.vs_reference)
        cells = [result.label, result.version or "", scenarios.main_figure(result), speed]
        cells += [wording.shown_error(case, result), wording.check(case, result)]
        yield _markdown_row([*map(_escaped, cells)])
    yield ""
    further = (
        costs.table(case, costs.columns(case)),
        costs.mean_and_tail(case),
        costs.against_table(case),
        wording.accuracy_table(case),
        wording.loss_table(case),
    )
    for rows in (*scenarios.tables(case).values(), *further):
        yield from _markdown_figures(rows)
    failures = {wording.failure(x): x.status == "unsupported" for x in case.results if x.status != "ok"}
    groups = {
        "Result": [case.summary],
        "Speed": [sentence, *conclusion.winner_by_size(case)],
        "Generated": scenarios.texts(case),
    }
    groups["Loss"] = wording.lossiest_layers(case)
    groups["Problem"] = [line for line, is_refusal in failures.items() if not is_refusal] + wording.findings(case)
    groups["Undecided"] = wording.undecided(case)
    groups["Not run"] = [line for line, is_refusal in failures.items() if is_refusal]
    yield from (f"- {kind}: {_escaped(line)}" for kind, lines in groups.items() for line in lines if line)
    yield from _markdown_remarks(own)
    for words, command in wording.follow_ups(case).items():
        yield from ("", words, "", f"    {command}")
    yield ""


def to_markdown(report: Report) -> str:
    lines = [f"## Lockstep: {overall(report).lower()}", "", f"Result: {_escaped(headline(report))}", ""]
    is_suite, said = len(report.cases) > 1 and conclusion.is_a_comparison(report), remarks.gathered(report.cases)
    if sentence := conclusion.of_run(report):
        lines += [f"Speed: {_escaped(sentence)}", ""]
    if is_suite:
        lines += _markdown_overview(report)
    if report.location:
        lines += [*(f"- {_escaped(line)}" for line in wording.location_remarks(report.location)), ""]
    if found := report.layers:
        header, *rows = layers.table(report)
        lines += [*markdown_table("Layers", header, rows), _escaped(layers.caption(found)), ""]
        lines += [*(f"- Note: {_escaped(line)}" for line in found.notes), ""]
    if record := report.compression:
        tables = {"Stages": stages.table(record, report.cases), "Sensitivity": stages.sensitivity_table(record)}
        for title, rows in (tables | {"Channels": stages.channel_table(record)}).items():
            lines += markdown_table(title, rows[0], rows[1:]) if rows[1:] else []
        lines += [*(f"- Note: {_escaped(line)}" for line in record.notes), ""]
    if said.shared:
        lines += [*_markdown_remarks(said.shared), ""]
    for case, own in zip(report.cases, said.own, strict=True):
        lines += _markdown_case(case, own, conclusion.sentence(case) if is_suite else "")
    # The command is indented, since it may hold a fence.
    lines += [f"Measured on {_escaped(report.host.cpu)} with:", "", f"    {wording.command(report)}", ""]
    return "\n".join(lines)


def _cell(value: object) -> object:
    """Escapes text that starts like a formula, which a spreadsheet would take for one."""
    if not isinstance(value, str):
        return value
    return f"'{one_line(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else one_line(value)


_OF_RESULT = ("label", "engine", "version", "status", "agrees", "threads", "schedules", "device")
_OF_LATENCY = ("median", "mean", "std", "min", "max", "p90", "p99")
_OF_RATIO = {"ratio": "ratio", "ratio_low": "low", "ratio_high": "high", "speed": "verdict"}
_OF_ACCURACY = {"top1": "top1", "top5": "top5", "metric": "metric", "top1_agreement": "agreement"}
_OF_THROUGHPUT = {name: name for name in ("samples_per_s", "instances", "batch_size", "max_latency_ms")}
_OF_THROUGHPUT |= {"instance_threads": "threads", "request_p99_ms": "p99_ms"}
_OF_GENERATION = ("first_token_ms", "tokens_per_s", "bandwidth_share", "text")
_OF_COST = ("gflops", "compile_s", "compile_cached", "first_run_ms", "peak_rss_mb", "message")


def _gated_ratios(result: Result) -> dict[str, Ratio | None]:
    return {"baseline": result.vs_baseline, "memory": result.memory_ratio, "load": result.load_ratio}


def _csv_row(case: Case, result: Result) -> Mapping[str, object]:
    """Returns a cell for every column, in the order of the columns."""
    row: dict[str, object] = {"case": case.name, "verdict": case.verdict}
    row |= {name: getattr(result, name) for name in _OF_RESULT}
    row["rel_rms"] = wording.worst_error(result)
    row |= {f"{name}_ms": getattr(result.latency_ms, name, None) for name in _OF_LATENCY}
    row |= {title: getattr(result.vs_reference, name, None) for title, name in _OF_RATIO.items()}
    row |= {name: getattr(result, name) for name in _OF_COST}
    row |= {title: getattr(result.accuracy, name, None) for title, name in _OF_ACCURACY.items()}
    row["across_hosts"] = result.vs_reference and result.vs_reference.across_hosts
    row |= {"roofline_share": result.roofline_share, "scenario": case.scenario}
    row |= {title: getattr(result.throughput, name, None) for title, name in _OF_THROUGHPUT.items()}
    row |= {name: getattr(result.generation, name, None) for name in _OF_GENERATION}
    row["upper_per_s"] = result.throughput and result.throughput.upper_per_s
    row["buckets"] = result.mix and " ".join(map(str, result.mix.buckets))
    row |= {"leak_mb_per_call": result.leak_mb_per_call, "baseline": result.baseline}
    row |= {f"{name}_ratio": getattr(found, "ratio", None) for name, found in _gated_ratios(result).items()}
    return row


def to_csv(report: Report) -> str:
    # Every row has the same titles, and a report without results needs them too.
    titles = [*_csv_row(Case(name=""), Result(label="", backend="", status="ok"))]
    text = io.StringIO()
    writer = csv.DictWriter(text, titles)
    writer.writeheader()
    for case in report.cases:
        rows = [_csv_row(case, result) for result in case.results]
        summary = {"case": case.name, "verdict": case.verdict, "scenario": case.scenario, "message": case.summary}
        for row in rows or [summary]:
            writer.writerow({title: _cell(value) for title, value in row.items()})
    return text.getvalue()
