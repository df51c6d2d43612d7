"""Runs a tuning trial in a forked process, which has TVM imported already and can be killed."""

import json
import os
import select
import signal
from collections.abc import Callable
from typing import Any

from lockstep_services.engine_api.adapter import Unavailable, last_line


def run_forked(trial: Callable[[Callable[[], None]], dict[str, Any]], timeout_s: float) -> dict[str, Any]:
    """Returns the trial's result, or an `error`.

    The timeout starts when the trial has its device and calls its argument.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            outcome = trial(lambda: print(file=os.fdopen(os.dup(writing), "w"), flush=True))
        except Exception as error:
            outcome = {"unavailable" if isinstance(error, Unavailable) else "error": last_line(error)[:300]}
        finally:
            os.write(writing, json.dumps(outcome).encode())
            os._exit(0)
    os.close(writing)
    try:
        if (answer := os.read(reading, 1 << 16)) == b"\n":
            if not select.select([reading], [], [], timeout_s)[0]:
                return {"error": f"no result within {timeout_s:g} s"}
            answer = os.read(reading, 1 << 16)
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    found: dict[str, Any] = json.loads(answer) if answer.strip() else {"error": "it crashed"}
    if "unavailable" in found:
        raise Unavailable(found["unavailable"])
    return found
