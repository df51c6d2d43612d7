"""Has a worker prepare a model, with the help of a second one if the engine keeps its compiler apart."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep_services.server.lease import HeldLease
from lockstep_services.worker import messages

_OF_THE_COMPILER = ("compile_s", "compile_cached", "newly_cached")


def prepare(
    lease: HeldLease,
    session: str,
    command: messages.Prepare,
    call: Callable[[str, messages.Prepare], Iterator[messages.Event]],
    start_compiler: Callable[[], str],
) -> Iterator[messages.Event]:
    """Yields progress events, and then one result or failure."""
    for event in call(session, command):
        if "needs_compiler" not in event:
            yield event
    if "needs_compiler" not in event:
        return
    command, compiler, is_compiled = replace(command, may_compile=True), start_compiler(), False
    records = Path(command.records).read_text(encoding="utf-8").splitlines() if command.records else []
    try:
        for event in call(compiler, command):
            records += filter(None, [event.get("progress", {}).get("record")])
            if not (is_compiled := "result" in event):
                yield event
    finally:
        lease.end_session(compiler)
        if not is_compiled:
            lease.end_session(session)
    if not is_compiled:
        return
    compiled: Any = event["result"]
    # The build is found by the records that it was made with, which tuning has added to.
    path = lease.worker(session).folder / "records"
    path.write_text("\n".join(records), encoding="utf-8")
    for event in call(session, replace(command, records=str(path))):
        if result := dict(event.get("result", {})):
            event["result"] = result | {name: compiled[name] for name in _OF_THE_COMPILER}  # type: ignore[typeddict-item]
        yield event
