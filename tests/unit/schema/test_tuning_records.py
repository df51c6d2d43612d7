import json

from lockstep._schema.tuning_records import append_record, read_records
from stored_files import lines
from support import SAMPLES

SAMPLE = SAMPLES / "records-1.jsonl"


def test_format_1_opens_whole_even_after_a_torn_line(tmp_path):
    assert [json.loads(record.model_dump_json()) for record in read_records(SAMPLE)] == lines(SAMPLE)
    first = SAMPLE.read_text().splitlines()[0]
    (tmp_path / "db").write_text(f"{first}\n{first[:40]}")
    append_record(tmp_path / "db", first)
    assert len(read_records(tmp_path / "db")) == 2
