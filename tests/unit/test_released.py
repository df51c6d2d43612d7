"""What each release stored still opens."""

import json

import pytest

from lockstep._render.html import to_html
from lockstep._render.text_forms import to_csv, to_junit, to_markdown
from lockstep._schema.bisection import Bisection
from lockstep._schema.comparison import Comparison
from lockstep._schema.conformance import Conformance
from lockstep._schema.files import read_report, report_json
from lockstep._schema.report import Location
from lockstep._schema.tuning_records import read_records
from support import holds, read_json


@pytest.mark.parametrize("command", ["run", "suite", "bisect", "locate", "compress", "log"])
def test_its_reports_open_whole_and_take_every_form(release, command):
    report = read_report(release / "files" / command)
    assert holds(json.loads(report_json(report)), read_json(release / "files" / command / "report.json"))
    assert all(form(report) for form in (to_html, to_markdown, to_csv, to_junit))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bisect/bisect.json", Bisection),
        ("locate/locate.json", Location),
        ("conformance/conformance.json", Conformance),
        ("compare.json", Comparison),
    ],
)
def test_the_other_results_open_whole(release, name, kind):
    found = read_json(release / "files" / name)
    assert holds(kind.model_validate(found).model_dump(mode="json"), found)


def test_its_tuning_records_open_whole(release):
    path = release / "files" / "records.jsonl"
    today = [record.model_dump(mode="json") for record in read_records(path)]
    assert holds(today, [*map(json.loads, path.read_text().splitlines())])
