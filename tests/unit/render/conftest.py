import pytest

from lockstep._schema.files import read_report
from lockstep._schema.report import Case
from stored_files import SAMPLE
from unit.render.hostile_names import NAMES


@pytest.fixture
def report():
    found = read_report(SAMPLE)
    found.cases += [Case(name=name, verdict="skipped", summary=name) for name in NAMES]
    return found
