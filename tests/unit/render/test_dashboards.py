import json

import pytest

from lockstep._render.dashboards import to_bencher, to_github_action_benchmark
from lockstep._schema.report import Result
from unit.render.cases import case_of, report_of


@pytest.fixture
def report():
    case = case_of({"ort": 10, "tvm": 5}, name="net")
    case.results.append(Result(label="broken", backend="broken", status="crashed"))
    return report_of(case)


def test_bencher_gets_nanoseconds_and_ratios_of_what_ran(report):
    found = json.loads(to_bencher(report))
    assert [*found] == ["net / ort", "net / tvm"]
    assert found["net / ort"]["latency"]["value"] == pytest.approx(1e7, rel=0.01)
    ratio = found["net / tvm"]["ratio-to-reference"]
    assert ratio["lower_value"] < ratio["value"] == 0.5 < ratio["upper_value"]


def test_the_action_gets_a_name_a_unit_and_a_value_for_each(report):
    found = [(x["name"], x["unit"], round(x["value"], 1)) for x in json.loads(to_github_action_benchmark(report))]
    assert found == [("net / ort", "ms", 10), ("net / tvm", "ms", 5), ("net / tvm ÷ ort", "×", 0.5)]
