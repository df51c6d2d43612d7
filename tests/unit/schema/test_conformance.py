from lockstep._schema.conformance import Conformance
from support import SAMPLES, holds, read_json


def test_the_first_format_still_opens():
    sample = read_json(SAMPLES / "conformance-1.json")
    assert holds(Conformance.model_validate(sample).model_dump(), sample)
