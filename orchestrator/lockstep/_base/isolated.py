"""Calls a function in a Python process of its own. Its arguments and its result travel as JSON.

multiprocessing would either fork a process that has gRPC's threads, or import the user's main script again.
"""

import json
import logging
import os
import pkgutil
import subprocess
import sys
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

from lockstep._base.errors import BackendFailure


def command_for(function: str) -> list[str]:
    """Returns the command that calls MODULE:FUNCTION with the arguments on its standard input."""
    return [sys.executable, "-P", "-m", __name__, function]


def result_in(output: str) -> Any:
    """Returns what the function returned, or raises BackendFailure with what it raised."""
    answer = json.loads(output)
    if "error" in answer:
        raise BackendFailure("error", answer["error"], answer["details"])
    return answer["result"]


def call_isolated(function: str, arguments: Mapping[str, object], timeout_s: float) -> Any:
    """Raises BackendFailure if the function fails, dies or takes too long. Paths arrive as text."""
    given = json.dumps(arguments, default=str)
    try:
        done = subprocess.run(
            command_for(function),
            input=given,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise BackendFailure("timeout", f"it took more than {timeout_s:g} s") from None
    if done.returncode or not done.stdout:
        raise BackendFailure("crashed", "its process died", done.stderr)
    return result_in(done.stdout)


def _main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    # Native libraries print too, so the answer gets the standard output to itself.
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        answer = {"result": pkgutil.resolve_name(sys.argv[1])(**json.load(sys.stdin))}
    except Exception as error:
        answer = {
            "error": " ".join(f"{type(error).__name__}: {error}".split())[:400],
            "details": traceback.format_exc(),
        }
    print(json.dumps(answer), file=channel, flush=True)
    os._exit(0)  # A library's threads can crash an interpreter that is shutting down.


if __name__ == "__main__":
    _main()
