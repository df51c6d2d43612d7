from pathlib import Path

import pytest

from lockstep._output.reports import reporting, stored_cases
from lockstep._schema.report import Case
from support import result_of


def bytes_written():
    return int(Path("/proc/thread-self/io").read_text().split()[3])


def test_a_long_suite_writes_a_few_times_its_report_and_loses_no_case(tmp_path):
    before = bytes_written()
    with reporting(tmp_path) as folder:
        folder.report.cases = [Case(name=str(index)) for index in range(150)]
        for case in folder.report.cases:
            folder.save_progress()
            case.results, case.key = [result_of("a")], "key"
            folder.save_progress(case)
        assert len({case.name for case, _ in stored_cases(tmp_path) if case.key}) == 150
    assert bytes_written() - before < 8 * (tmp_path / "report.json").stat().st_size


def test_a_resumed_run_that_is_interrupted_keeps_the_cases_that_it_could_not_reuse(tmp_path):
    for name in ("first", "second"):
        with pytest.raises(KeyboardInterrupt), reporting(tmp_path, is_resumed=True) as folder:
            folder.report.cases = [Case(name=name, key=name, results=[result_of("a")])]
            folder.save_progress()
            raise KeyboardInterrupt
    assert [case.name for case, _ in stored_cases(tmp_path)] == ["first", "second"]
