import jsonschema

from lockstep._schema.report import json_schema
from stored_files import SAMPLE
from support import ROOT, read_json


def test_the_published_schema_is_current_and_fits_the_sample():
    published = read_json(ROOT / "docs/report.schema.json")
    assert published == json_schema(), "run: lockstep report --schema > docs/report.schema.json"
    jsonschema.validate(read_json(SAMPLE), published)


def test_the_schema_describes_every_field():
    plain = {"name", "shape", "dtype", "op_type", "input_set", "median", "mean", "std", "min", "max", "p90", "p99"}
    schema = json_schema()
    records = {"Report": schema, **schema["$defs"]}
    undescribed = [
        f"{title}.{name}"
        for title, record in records.items()
        for name, field in record["properties"].items()
        # A diagnostic is a plain dataclass, whose fields the manual describes.
        if "description" not in field and name not in plain and title != "Diagnostic"
    ]
    assert undescribed == []
