import json

import pytest

from lockstep._base.errors import UsageError
from lockstep._schema.tuning_database import RECORDS, WORKLOADS, add_to_database, database_lines

RECORD = [[[], []], [0.5], {"kind": "llvm"}, []]


def test_records_name_their_workload_by_its_position_however_they_arrive(tmp_path):
    sent = [{"workload": ["7", "YQ=="]}, {"workload": ["9", "Yg=="]}, {"of": "9", "record": RECORD}]
    for line in [*sent, sent[0]]:
        add_to_database(tmp_path / "new", line)
    assert json.loads((tmp_path / "new" / RECORDS).read_text()) == [1, RECORD]
    assert [*map(json.loads, database_lines(tmp_path / "new"))] == sent


def test_a_line_that_was_cut_short_is_skipped_and_then_removed(tmp_path):
    (tmp_path / WORKLOADS).write_text('["7","YQ=="]')
    (tmp_path / RECORDS).write_text(f'{json.dumps([0, RECORD])}\r\n[0,[[["Split"')
    assert len(database_lines(tmp_path)) == 2
    add_to_database(tmp_path, {"of": "7", "record": RECORD})
    assert [*map(json.loads, (tmp_path / RECORDS).read_text().splitlines())] == [[0, RECORD]] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [("latency,3", "line 1 is not as MetaSchedule writes it"), ("[1, [0, 0, 0, 0]]", "fits no workload")],
)
def test_other_content_is_named(tmp_path, line, message):
    (tmp_path / WORKLOADS).write_text('["7","YQ=="]\n')
    (tmp_path / RECORDS).write_text(line)
    with pytest.raises(UsageError, match=message):
        database_lines(tmp_path)
