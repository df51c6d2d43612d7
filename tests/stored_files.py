"""Finds and reads the files that Lockstep stores."""

import json

from lockstep._output.folders import RECORD
from support import SAMPLES, TESTS

RELEASED = TESTS / "released" / "127eb89" / "files"

SAMPLE = SAMPLES / "report-1.json"


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name != RECORD}


def pinned(release, *, of_msc):
    return {x for x in (release / "surface.txt").read_text().splitlines() if x.startswith("lockstep_msc") == of_msc}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
