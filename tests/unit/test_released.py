"""What each release stored still opens."""

import json
import shutil

import pytest

from lockstep._base.errors import UsageError
from lockstep._output.folders import RECORD, check_files
from lockstep._output.reports import stored_cases
from lockstep._render.html import to_html
from lockstep._render.junit import to_junit
from lockstep._render.markdown import to_markdown
from lockstep._render.rows import to_csv
from lockstep._schema.bisection import Bisection
from lockstep._schema.comparison import Comparison
from lockstep._schema.conformance import Conformance
from lockstep._schema.files import read_report, report_json
from lockstep._schema.history import History
from lockstep._schema.location import Location
from lockstep._schema.tuning_records import read_records
from lockstep._workflows.compare.reports import Gates, compare_reports
from lockstep._workflows.history.workflow import read_history
from stored_files import lines
from support import TESTS, holds, read_json

RELEASES = TESTS / "released"


def each(pattern):
    """Runs a test on every release's files of that name."""
    paths = sorted(RELEASES.glob(f"*/files/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASES)))


@each("*/report.json")
def test_its_reports_open_whole_and_take_every_form(path):
    report = read_report(path)
    assert holds(json.loads(report_json(report)), read_json(path))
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


@each("history.json")
def test_its_history_opens_whole(path):
    assert holds(History.model_validate_json(path.read_bytes()).model_dump(mode="json"), read_json(path))


@each("cases.jsonl")
def test_its_journal_opens_whole(path, tmp_path):
    (tmp_path / ".lockstep-run-1").mkdir()
    shutil.copy(path, tmp_path / ".lockstep-run-1")
    today = [json.loads(report_json(case)) for case, _ in stored_cases(tmp_path)]
    assert today
    assert holds(today, [entry["case"] for entry in lines(path)])


@each(f"run/{RECORD}")
def test_its_record_of_files_tells_ours_from_the_users(path, tmp_path):
    folder = shutil.copytree(path.parent, tmp_path / "out")
    check_files(folder, ["report.json", "report.html"])
    (folder / "report.html").write_text("mine")
    with pytest.raises(UsageError):
        check_files(folder, ["report.html"])


def test_its_results_of_our_kernels_join_those_of_tvm_lockstep(release, tmp_path):
    stored = (release / "files" / "run" / "report.json").read_text()
    later = stored.replace('"tvm:', '"tvm-lockstep:').replace('"tvm"', '"tvm-lockstep"')
    (tmp_path / "old.json").write_text(stored)
    (tmp_path / "new.json").write_text(later)
    entries = compare_reports(tmp_path / "old.json", tmp_path / "new.json", Gates()).entries
    [ours] = [entry for entry in entries if entry.label and "tvm" in entry.label]
    assert (ours.label, ours.outputs) == ("tvm-lockstep:mcpu=x86-64", "identical")
    [series] = [one for one in read_history(tmp_path).series if "tvm" in one.label]
    assert (series.label, series.reports, series.steps) == ("tvm-lockstep:mcpu=x86-64", [0, 1], [])
