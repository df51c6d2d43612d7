"""Lays the report's tables out for a terminal of a given width."""

from collections.abc import Iterator, Mapping, Sequence

from rich.table import Column, Table
from rich.text import Text

from lockstep._base.text import plain
from lockstep._render import costs, overview, ratios, scenarios, times, wording
from lockstep._schema.report import Case, Report, Result

_STYLES = {
    "good": "green", "agrees": "green", "faster": "green", "bad": "bold red", "differs": "bold red",
    "dim": "dim", "reference": "dim", "unsupported": "dim", "slower": "", "same": "", "": "",
}  # fmt: skip
FASTEST = "*"
_GAP = 2
_OPERATORS_SHOWN = 6
# A longer name is folded before a column is given up for it.
_NAME_WIDTH = 24
_LEAST_NAME_WIDTH = 11
# These join a case's table in this order, as far as they fit. A microbenchmark has its rates first.
_EXTRAS, _RATES = (costs.MEMORY, costs.COMPILE), (costs.GFLOPS, costs.ROOFLINE)
# The first text of a column is its title.
_Column = list[Text]


def style_of(word: str) -> str:
    return _STYLES.get(word, "yellow")


def _width(column: _Column) -> int:
    return max(line.cell_len for cell in column for line in cell.split(allow_blank=True))


def _room(names: _Column, columns: Sequence[_Column], width: int) -> int:
    """Returns the width that these columns leave free."""
    return width - _GAP - min(_width(names), _NAME_WIDTH) - sum(_GAP + _width(column) for column in columns)


def _table(names: _Column, columns: Sequence[_Column], width: int, numbers: Sequence[str] = ()) -> Table:
    """Makes a table in which the names are folded first, and no cell is cut short."""
    left = width - _GAP - sum(_GAP + _width(column) for column in columns)
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, _GAP))
    table.add_column(names[0], overflow="fold", width=min(_width(names), max(left, _LEAST_NAME_WIDTH)))
    for title, *_ in columns:
        table.add_column(title, justify="right" if title.plain in numbers else "left", overflow="fold")
    for row in [*zip(names, *columns, strict=True)][1:]:
        table.add_row(*row)
    return table


def figures(rows: Sequence[Sequence[str]], width: int) -> Table:
    """Makes a table in which the first row is the header, and the first column names the rows."""
    names, *columns = ([*map(plain, column)] for column in zip(*rows, strict=True))
    if _room(names, columns, width) < 0:  # An interval or a caveat moves to the next line.
        columns = [[plain(x.plain.replace(" (", "\n(").replace(", ", ",\n")) for x in column] for column in columns]
    return _table(names, columns, width, rows[0])


def _speed(case: Case, result: Result, joint: str) -> Text:
    found = times.shown_ratio(case, result)
    speed = plain(ratios.speed(found), style_of(found.verdict) if found else "")
    return Text(joint).join([speed, *(plain(caveat, "yellow") for caveat in ratios.caveats(case, result))])


def _outputs(case: Case, result: Result) -> Text:
    check = wording.check(case, result)
    return Text(" ").join(filter(None, [plain(check, style_of(check)), plain(wording.shown_error(case, result))]))


def of_case(case: Case, width: int) -> tuple[Table, Mapping[str, list[str]]]:
    """Returns a case's table, and the columns that did not fit into it."""
    results, further = case.results, costs.columns(case)
    names = [Text("backend"), *(plain(result.label) for result in results)]
    medians = [Text(scenarios.main_title(case)), *(Text(scenarios.main_figure(case, result)) for result in results)]
    has_errors = any(wording.shown_error(case, result) for result in results)
    outputs = [Text("check, rel_rms" if has_errors else "check"), *(_outputs(case, x) for x in results)]
    columns = [medians, outputs]
    if any(times.shown_ratio(case, result) for result in results):
        heading = Text(ratios.title(case))
        beside, below = ([heading, *(_speed(case, x, joint) for x in results)] for joint in (", ", ",\n"))
        columns.insert(1, beside if _room(names, [*columns, beside], width) >= 0 else below)
    order = (*_RATES, *_EXTRAS) if case.model.startswith("ops:") else (*_EXTRAS, *_RATES)
    extras = {name: [Text(name), *map(Text, further[name])] for name in order if name in further}
    kept: list[str] = []
    for title in extras:
        if _room(names, [*columns, *(extras[one] for one in (*kept, title))], width) < 0:
            break
        kept.append(title)
    columns += [extras[title] for title in further if title in kept]
    left_out = {title: cells for title, cells in further.items() if title not in kept}
    return _table(names, columns, width, (medians[0].plain, *kept)), left_out


def _overview_cell(cell: overview.Cell, *, with_speed: bool) -> Text:
    time = plain(f"{cell.time}{FASTEST}", "bold") if cell.is_fastest else plain(cell.time)
    head = Text(" ").join(filter(None, [time, plain(cell.speed if with_speed else "", style_of(cell.verdict))]))
    caveats = plain(cell.caveats.replace(", ", ",\n").replace("against ", "against\n"), "yellow")
    return Text("\n").join(filter(None, [head, caveats, plain(cell.problem, style_of(cell.problem))]))


def of_suite(report: Report, width: int) -> Iterator[Table]:
    """Yields the table of cases by backends. It is split only where the backends do not fit side by side."""
    rows, labels = overview.rows(report), overview.labels(report)
    names, verdicts = [Text("case"), *(plain(row.case.name) for row in rows)], []
    if any(row.verdict != "agree" for row in rows):
        styles = [style_of(wording.tone(row.case)) for row in rows]
        texts = [row.verdict.replace(", ", ",\n") for row in rows]
        verdicts = [[Text("verdict"), *map(plain, texts, styles)]]
    for with_speed in (True, False):
        columns = verdicts + [
            [_folded(label), *(_overview_cell(row.cells[index], with_speed=with_speed) for row in rows)]
            for index, label in enumerate(labels)
        ]
        if _room(names, columns, width) >= 0:
            break
    least, part = [Text("x" * min(_width(names), _LEAST_NAME_WIDTH))], list[_Column]()
    for column in columns:
        if part and _room(least, [*part, column], width) < 0:
            yield _table(names, part, width)
            part = []
        part.append(column)
    yield _table(names, part, width)


def _folded(label: str, width: int = 16) -> Text:
    return plain("\n".join(label[start : start + width] for start in range(0, len(label), width)))


def of_profile(result: Result) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("ms", "share"))
    heading = Column(plain(f"{result.label}, by operator"), overflow="fold", width=56)
    table = Table(heading, *numbers, box=None, header_style="dim", padding=(0, 0, 0, _GAP))
    for kind, ms, share in wording.time_by_kind(result)[:_OPERATORS_SHOWN]:
        table.add_row(plain(kind), wording.figure(ms), f"{share:.0%}")
    return table
