import shutil

import numpy as np
import pytest

from lockstep._base.errors import UsageError
from lockstep._render.html import history_page
from lockstep._schema.history import History
from lockstep._schema.measurements import Throughput
from lockstep._workflows.history.workflow import read_history
from support import SAMPLES
from unit.render.cases import case_of, report_of


def write(folder, change=lambda day, case: None, days=20):
    """Writes a report for each day, on a machine whose speed swings, under names that are not in their order."""
    random = np.random.default_rng(0)
    for day in range(days):
        clock = random.uniform(1, 2)
        case = case_of({"ort": 10 * clock, "tvm": 8 * clock * random.lognormal(0, 0.01)})
        case.results[1].packages = {"apache-tvm": "0.26", "numpy": "2.0"}
        change(day, case)
        report = report_of(case).model_copy(update={"created": f"2026-03-{day + 1:02}T00:00:00+00:00"})
        (folder / f"run-{day * 7 % days}").mkdir()
        (folder / f"run-{day * 7 % days}" / "report.json").write_text(report.model_dump_json())


def upgrade(day, case):
    if day >= 12:
        case.results[1].vs_reference.ratio *= 1.1
        case.results[1].packages["apache-tvm"] = "<b>0.27"


def test_a_flat_ratio_has_no_step_although_the_times_swing(tmp_path):
    write(tmp_path)
    [series] = read_history(tmp_path).series
    assert (series.label, series.reference, len(series.values), series.steps) == ("tvm", "ort", 20, [])


def test_a_step_stands_beside_the_package_that_changed(tmp_path):
    write(tmp_path, upgrade)
    found = read_history(tmp_path)
    [step] = found.series[0].steps
    assert (step.kind, found.reports[step.report].created[:10]) == ("speed", "2026-03-13")
    assert step.changes == {"apache-tvm": ("0.26", "<b>0.27")}
    assert "&lt;b&gt;0.27" in history_page(found)


def test_a_mismatch_and_a_crash_are_steps(tmp_path):
    def change(day, case):
        case.results[1].agrees = day < 5
        case.results[1].status = "crashed" if day == 19 else "ok"

    write(tmp_path, change)
    assert [(x.kind, x.report) for x in read_history(tmp_path).series[0].steps] == [("outputs", 5), ("status", 19)]


def test_a_damaged_report_is_named_and_other_files_are_ignored(tmp_path):
    write(tmp_path, days=3)
    (tmp_path / "run-1" / "report.json").write_text('{"format": 1, "cas')
    (tmp_path / "settings.json").write_text("[1, 2]")
    found = read_history(tmp_path)
    assert (len(found.reports), len(found.notes)) == (2, 1)
    assert "run-1" in found.notes[0]


def test_a_folder_without_reports_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no report"):
        read_history(tmp_path)


def test_every_released_report_is_read(tmp_path, release):
    shutil.copytree(release / "files", tmp_path / "files")
    found = read_history(tmp_path)
    assert (len(found.reports), found.notes) == (len([*tmp_path.rglob("report.json")]), [])
    assert found.series[0].label in history_page(found)


def test_the_stored_sample_opens():
    found = History.model_validate_json((SAMPLES / "history-1.json").read_bytes())
    assert [step.report for step in found.series[0].steps] == [12]


def test_a_case_that_stops_running_and_runs_again_has_two_steps(tmp_path):
    def change(day, case):
        if 5 <= day < 8:
            case.results = []
            case.error = "m.onnx is truncated"

    write(tmp_path, change)
    for series in read_history(tmp_path).series:
        steps = [(step.report, step.text) for step in series.steps]
        assert steps == [(5, "it was ok, and is not run: m.onnx is truncated"), (8, "it was not run, and is ok")]


def test_a_rate_that_falls_to_zero_is_a_step(tmp_path):
    def change(day, case):
        sizes = dict.fromkeys(("instances", "threads", "batch_size", "requests", "checked_calls", "peak_rss_mb"), 1)
        case.results[1].throughput = Throughput(samples_per_s=50 * (day < 9), p50_ms=1, p99_ms=1, set_ups=[], **sizes)

    write(tmp_path, change)
    [step] = read_history(tmp_path).series[0].steps
    assert (step.report, step.text) == (9, "it was ok, and is over its limit on latency at every rate")


@pytest.mark.parametrize(
    "damage", [('"outputs":[]', '"outputs":[{"name":1}]'), ('"outputs":[]', '"outputs":' + "[" * 9999)]
)
def test_a_report_with_damaged_outputs_is_left_out(tmp_path, damage):
    write(tmp_path, days=3)
    path = tmp_path / "run-1" / "report.json"
    path.write_text(path.read_text().replace(*damage))
    found = read_history(tmp_path)
    assert (len(found.reports), len(found.notes)) == (2, 1)


def test_a_lasting_rise_in_memory_is_a_step(tmp_path):
    def change(day, case):
        case.results[1].peak_rss_mb = (200 if day < 12 else 260) + day % 3

    write(tmp_path, change)
    found = read_history(tmp_path)
    steps = [(series.label, step.kind, step.report) for series in found.cost_series for step in series.steps]
    assert steps == [("tvm", "memory", 12)]
