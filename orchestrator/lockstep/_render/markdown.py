"""Renders the report as Markdown. Names come from models, and stay text."""

import re
from collections.abc import Iterator, Sequence

from lockstep._base.text import one_line
from lockstep._render import conclusion, costs, layers, overview, ratios, remarks, scenarios, stages, times, wording
from lockstep._render.briefing import briefing
from lockstep._render.headlines import headline, overall
from lockstep._schema.report import Case, Report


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
        yield _markdown_row(
            ["backend", "version", scenarios.main_title(case), ratios.title(case), "rel_rms", "outputs"]
        )
        yield _markdown_row(["---", "---", "---:", "---", "---:", "---"])
    for result in case.results:
        speed = ratios.with_caveats(case, result, times.shown_ratio(case, result))
        cells = [result.label, result.version or "", scenarios.main_figure(case, result), speed]
        cells += [wording.shown_error(case, result), wording.check(case, result)]
        yield _markdown_row([*map(_escaped, cells)])
    yield ""
    further = (
        costs.table(case, costs.columns(case)),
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
    is_suite = len(report.cases) > 1 and conclusion.is_a_comparison(report)
    said = remarks.gathered(report.cases, routine=True)
    if caveats := remarks.of_cases(report.cases, verbose=False):
        lines += [*_markdown_remarks(caveats), ""]
    for title, text in briefing(report).items():
        lines += [f"**{title}:** {_escaped(text)}", ""]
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
    if report.command:  # It is indented, since it may hold a fence.
        lines += ["To repeat this run:", "", f"    {wording.command(report)}", ""]
    return "\n".join(lines)
