"""`lockstep report`, on the sample of format 1, whose backends have hostile names."""

import csv
import io
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import bs4
import jsonschema
import pytest
from markdown_it import MarkdownIt

from lockstep._base.errors import UsageError
from lockstep._render.charts import LogAxis, scalings
from lockstep._render.html import to_html
from lockstep._render.text_forms import to_csv, to_junit, to_markdown
from lockstep._schema.files import read_report, report_json
from lockstep._schema.report import Case, Report, TensorSpec, json_schema
from support import SAMPLES, holds, read_json, result_of

SAMPLE = SAMPLES / "report-1.json"
LABELS = ["onnxruntime", "<script>alert(1)</script>", "+1|[red]*a*`b`"]
NAMES = ["=1+1", "<img src=x>", "a|b\\", "[red](http://x)", "@team _a_ &amp; www.x.org"]


@pytest.fixture
def report():
    found = read_report(SAMPLE)
    found.cases += [Case(name=name, verdict="skipped", summary=name) for name in NAMES]
    return found


def test_format_1_opens_whole_with_fields_from_the_future(tmp_path):
    stored = read_json(SAMPLE)
    stored["cases"][0]["results"][0]["later"] = {"field": [1]}
    (tmp_path / "report.json").write_text(json.dumps(stored), encoding="utf-16")
    assert holds(json.loads(report_json(read_report(tmp_path))), stored)


def test_the_published_schema_is_current_and_fits_the_sample():
    published = read_json(Path(__file__).parents[1] / "docs/report.schema.json")
    assert published == json_schema(), "run: lockstep report --schema > docs/report.schema.json"
    jsonschema.validate(read_json(SAMPLE), published)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLE.read_text()[:500], "truncated"),
        ("[]", "no Lockstep report"),
        ('{"format": 2, "cases": []}', "upgrade Lockstep"),
        ('{"format": 1, "cases": [{}]}', "cases.0.name"),
    ],
)
def test_what_is_no_report_is_named(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_report(tmp_path / "r.json")


def test_html_is_self_contained_and_starts_with_the_verdict(report):
    page = bs4.BeautifulSoup(to_html(report), "html.parser")
    assert page.body.get_text().strip().startswith("The outputs differ")
    assert page.select("script, img, link, iframe, [src]") == []
    assert all(link["href"].startswith("#") for link in page.select("[href]"))
    assert all(name in page.get_text() for name in LABELS + NAMES)
    assert [bool(polygon["points"]) for polygon in page.select("polygon")] == [True, True]
    assert shlex.split(page.select("pre")[-1].get_text()) == report.command


def test_markdown_keeps_names_as_text(report):
    page = bs4.BeautifulSoup(MarkdownIt().enable("table").render(to_markdown(report)), "html.parser")
    assert [row.td.get_text() for row in page.select("tbody tr")] == LABELS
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
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["8", "1", "1", None]
    assert sum(int(suite.get("skipped")) for suite in root) == 5


def test_the_command_picks_the_format_and_spares_the_report(lockstep, tmp_path):
    (tmp_path / "report.json").write_bytes(SAMPLE.read_bytes())
    assert lockstep("report", ".", env={"LC_ALL": "C", "PYTHONUTF8": 0}).stdout.startswith(
        "## Lockstep: the outputs differ"
    )
    assert lockstep("report", "report.json", "--out", "new/r.xml").code == 0
    assert ElementTree.parse(tmp_path / "new/r.xml").getroot().tag == "testsuites"
    assert lockstep("report", ".", "--format", "csv", "--out", "report.json").code == 2


def test_sweeps_become_scaling_charts():
    cases = [
        Case(
            name=f"m batch={batch} threads={threads}",
            batch_size=batch,
            inputs=[TensorSpec(name="x", shape=[batch, 8], dtype="float32")],
            results=[result_of("e", 10 * batch / threads, threads=threads)],
        )
        for batch, threads in ((1, 1), (8, 1), (8, 2))
    ]
    report = Report(format=1, cases=cases)
    by_batch, by_threads = scalings(report)
    assert (by_batch.title, by_batch.steps, by_threads.title) == ("m threads=1", [1, 8], "m batch=8")
    assert [value for _, value in by_threads.lines["e"]] == pytest.approx([100, 200], rel=0.01)
    assert to_html(report).count('class="scaling"') == 2


@pytest.mark.parametrize("ends", [(0.91, 1.1), (36, 44), (0.004, 900), (1, 1), (1.3, 4.5)])
def test_every_axis_has_ticks(ends):
    assert 2 <= len(LogAxis.around(ends).ticks()) <= 6
