"""Compares saved outputs with Polygraphy's default comparison. It runs in Polygraphy's environment."""

import contextlib
import json
import sys
import warnings
from typing import Any

import numpy as np
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER


def differing(sides: list[dict[str, Any]]) -> list[str]:
    """Polygraphy runs one input set by default, so only the first answer of each side counts."""
    reference, other = (IterationResult(dict(np.load(side["answers"][0][1]))) for side in sides)
    with contextlib.redirect_stdout(sys.stderr), np.errstate(all="ignore"):
        return [name for name, agrees in CompareFunc.simple()(reference, other).items() if not agrees]


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    while line := sys.stdin.readline():
        print(json.dumps(differing(json.loads(line))), flush=True)
