"""Compares saved outputs with the code of release 127eb89, which `peers.py` puts on this process's path."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from lockstep._workload.model import load_model

from lockstep._check.answers import Answer
from lockstep._check.pairs import PairChecker
from lockstep._workload.workload import Workload


def _probe(tensor: str, input_set: int) -> Any:
    """Asks the benchmark for the values behind indices."""
    print(json.dumps({"tensor": tensor, "input_set": input_set}), flush=True)
    path = json.loads(sys.stdin.readline())
    return np.load(path) if path else None


def differing(sides: list[dict[str, Any]]) -> list[str]:
    reference, other = (load_model(Path(side["model"])) for side in sides)
    answers = {
        label: [Answer(input_set, dict(np.load(path))) for input_set, path in side["answers"]]
        for label, side in zip(("reference", "other"), sides, strict=True)
    }
    spec = SimpleNamespace(tolerances={}, unordered=())
    workload = Workload(spec, reference, None, [], [], other_models={"other": other})
    verdicts = PairChecker(workload, _probe).check(answers, "other", "reference")
    return [name for name, verdict in verdicts.items() if verdict.comparison.difference]


if __name__ == "__main__":
    while line := sys.stdin.readline():
        print(json.dumps(differing(json.loads(line))), flush=True)
