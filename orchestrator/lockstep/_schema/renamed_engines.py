"""Gives today's name to stored results of `tvm` that ran Lockstep's own kernels, so that they join later ones."""

import re
from collections.abc import Sequence

from lockstep._schema.report import Case

_OLD = re.compile(r"^tvm(?=$|[@:#])")
_NEW = "tvm-lockstep"


def rename_engines(cases: Sequence[Case]) -> None:
    """Changes the cases of one report in place. A label that the user chose stays."""
    results = [result for case in cases for result in case.results if result.engine == "tvm"]
    # A backend that failed on one case has no schedules there.
    ours = {result.label for result in results if (result.schedules or "").startswith("lockstep")}

    def renamed(label: str) -> str:
        return _OLD.sub(_NEW, label) if label in ours else label

    for result in (result for result in results if result.label in ours):
        result.engine = _NEW
        result.backend = _OLD.sub(_NEW, result.backend)
        result.label = renamed(result.label)
    for case in cases:
        case.reference = case.reference and renamed(case.reference)
        for pair in case.agreement:
            pair.labels = (renamed(pair.labels[0]), renamed(pair.labels[1]))
