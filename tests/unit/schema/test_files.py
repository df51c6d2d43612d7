import json

import pytest

from lockstep._base.errors import UsageError
from lockstep._schema.files import read_report, report_json
from stored_files import SAMPLE
from support import holds, read_json


def test_format_1_opens_whole_with_fields_from_the_future(tmp_path):
    stored = read_json(SAMPLE)
    stored["cases"][0]["results"][0]["later"] = {"field": [1]}
    (tmp_path / "report.json").write_text(json.dumps(stored), encoding="utf-16")
    assert holds(json.loads(report_json(read_report(tmp_path))), stored)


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
