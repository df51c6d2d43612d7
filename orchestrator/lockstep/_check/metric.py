"""Loads and calls the user's own metric."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep._base.errors import UsageError, choices
from lockstep._base.files import first_bytes
from lockstep._config.values import file_of
from lockstep_proto._tensors import Array


@contextlib.contextmanager
def _running_users_code(prefix: str) -> Iterator[None]:
    """Keeps the user's code from choosing our exit code, or printing into the JSON on our standard output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SystemExit as error:
        advice = 'put what only a script should do under `if __name__ == "__main__":`'
        raise UsageError(f"{prefix}: it calls sys.exit({error.code!r}); {advice}") from error
    except Exception as error:
        raise UsageError(f"{prefix}: {error!r}") from error


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Any, Array], Any]

    def of(self, outputs: Mapping[str, Array], labels: Array) -> float:
        with _running_users_code(f"--metric {self.name}(outputs, labels) must give a number, but"):
            return float(self.function(next(iter(outputs.values())) if len(outputs) == 1 else dict(outputs), labels))


def load_metric(given: str) -> Metric:
    path, name = file_of(given), given.rpartition(":")[2]
    spec = None if str(path) == given else importlib.util.spec_from_file_location("lockstep_metric", path)
    if not spec or not spec.loader:
        raise UsageError(f"--metric {given}: write it as file.py:function")
    first_bytes(path, "the metric")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    try:
        with _running_users_code(f"--metric {given}: {path} does not run"):
            spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.absolute().parent))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UsageError(f"--metric {given}: there is no such function: {choices(name, functions)}")
    return Metric(name, functions[name])
