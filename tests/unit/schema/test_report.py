import jsonschema

from lockstep._schema.report import json_schema
from stored_files import SAMPLE
from support import ROOT, read_json


def test_the_published_schema_is_current_and_fits_the_sample():
    published = read_json(ROOT / "docs/report.schema.json")
    assert published == json_schema(), "run: lockstep report --schema > docs/report.schema.json"
    jsonschema.validate(read_json(SAMPLE), published)
