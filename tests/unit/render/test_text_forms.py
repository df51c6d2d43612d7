import csv
import io
from xml.etree import ElementTree

import bs4
from markdown_it import MarkdownIt

from lockstep._render.junit import to_junit
from lockstep._render.markdown import to_markdown
from lockstep._render.rows import to_csv
from unit.render.hostile_names import LABELS, NAMES


def test_markdown_keeps_names_as_text(report):
    page = bs4.BeautifulSoup(MarkdownIt().enable("table").render(to_markdown(report)), "html.parser")
    assert [cell.get_text() for cell in page.table.select("th")[2:]] == LABELS
    assert [row.td.get_text() for row in page.table.select("tbody tr")[1:]] == NAMES
    assert [row.td.get_text() for row in page.select("table")[1].select("tbody tr")] == LABELS
    assert [title.get_text() for title in page.select("h3")[1:]] == [f"{name}: skipped" for name in NAMES]
    assert page.select("script, img, a, em") == []


def test_csv_holds_no_formula(report):
    rows = list(csv.DictReader(io.StringIO(to_csv(report))))
    assert [row["label"] for row in rows[:3]] == [*LABELS[:2], f"'{LABELS[2]}"]
    assert float(rows[0]["median_ms"]) == report.cases[0].results[0].latency_ms.median
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())


def test_junit_counts_each_ending(report):
    report.cases[0].name += "\x00\x1b"
    root = ElementTree.fromstring(to_junit(report))
    endings = [(test.get("name"), [child.tag for child in test]) for test in root[0]]
    assert endings == list(zip(LABELS, [[], ["failure"], ["error"]], strict=True))
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["8", "1", "6", None]
