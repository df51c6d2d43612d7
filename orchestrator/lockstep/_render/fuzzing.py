"""Words the result of a search with random graphs: for a terminal, for its page and for bug reports."""

import re
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.errors import FINDING, OK
from lockstep._base.text import listed, one_line, plain, printable
from lockstep._schema.fuzzing import FaultKind, FuzzedBackend, FuzzFinding, Fuzzing

# The most serious comes first.
KINDS: dict[FaultKind, tuple[str, str]] = {
    "wrong": ("wrong result", "wrong results"),
    "crash": ("crash", "crashes"),
    "hang": ("hang", "hangs"),
    "refusal": ("refusal", "refusals"),
}
OWNERS = {"engine": "the engine's", "lockstep": "Lockstep's", "unknown": "open"}
_MOST_ROWS = 14
_MOST_OPERATORS = 4


def in_order(findings: Sequence[FuzzFinding]) -> list[FuzzFinding]:
    return sorted(findings, key=lambda one: ([*KINDS].index(one.cause.kind), -one.graphs, one.id))


def counted(findings: Sequence[FuzzFinding]) -> str:
    counts = Counter(one.cause.kind for one in findings)
    return listed([f"{counts[kind]} {names[counts[kind] > 1]}" for kind, names in KINDS.items() if counts[kind]])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(found: Fuzzing) -> str:
    graphs = _count(found.graphs, "graph")
    if found.exit_code == FINDING:
        which = " that the first backend does not have" if found.regressions_only else ""
        return f"Found {counted(found.failing)}{which} in {graphs}"
    if found.exit_code == OK and found.findings:
        return f"No regression in {graphs}. The first backend has or shares {counted(found.findings)}"
    if found.exit_code == OK:
        return f"Nothing {'new' if found.known else 'was found'} in {graphs}"
    if reasons := [one.text for one in found.diagnostics if one.severity == "undecided"]:
        return f"No verdict after {graphs}: {reasons[0]}"
    return f"Unfinished: {counted(found.failing) or 'nothing found'} so far, in {graphs}"


def remarks(found: Fuzzing) -> list[str]:
    return [one.text for one in found.diagnostics if one.severity != "finding" and one.text not in headline(found)]


def tone(found: Fuzzing) -> str:
    return {OK: "good", FINDING: "bad"}.get(found.exit_code or 0, "warn")


def extent(found: Fuzzing) -> str:
    compared = sum(bool(one.compared) for one in found.operators.values())
    seen = sum(bool(one.graphs) for one in found.known)
    known = f" {seen} of the {len(found.known)} known findings showed again." if found.known else ""
    graphs = f"{_count(found.compared, 'graph')} with {_count(compared, 'operator')}"
    return f"In {found.seconds:,.0f} s, {graphs} ran on two or more backends.{known}"


def operators(finding: FuzzFinding, most: int | None = None) -> str:
    names = [*dict.fromkeys(" + ".join(cause.operators) or "any operator" for cause in finding.causes)]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if most and len(names) > most else "")


def what(finding: FuzzFinding) -> str:
    cause = finding.cause
    return f"wrong {cause.symptom}" if cause.kind == "wrong" else cause.kind


def who(finding: FuzzFinding) -> str:
    return " or ".join(finding.cause.backends)


def conditions(finding: FuzzFinding) -> str:
    """Names what all of its causes need."""
    return listed([one for one in finding.cause.conditions if all(one in other.conditions for other in finding.causes)])


def origin(finding: FuzzFinding) -> str:
    if not (found := finding.origin):
        return ""
    if found.last_good:
        return f"It came with {found.first_bad}, and {found.last_good} does not have it."
    return f"{found.first_bad}, the oldest release that was tried, has it too."


def side(finding: FuzzFinding) -> str:
    """Says why the backend is taken to be the one at fault."""
    cause = finding.cause
    if len(cause.backends) > 1:
        return f"{listed(cause.backends)} differ, and ONNX's reference evaluator agrees with neither."
    if cause.kind != "wrong":
        others = f", and {finding.witness} runs it" if finding.witness else ""
        return f"ONNX's shape inference and its reference evaluator accept the model{others}."
    if finding.witness:
        return f"The expected outputs follow the specification, and {finding.witness} gives them too."
    return f"ONNX's shape inference and its reference evaluator agree on the expected {cause.symptom}."


def release(backend: FuzzedBackend) -> str:
    return f"{backend.engine or backend.backend} {backend.version or ''}".strip()


def backends(found: Fuzzing) -> str:
    return listed(
        [release(one) if one.label == one.engine else f"{one.label} ({release(one)})" for one in found.backends]
    )


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text).strip()}\n{fence}"


def bug_report(found: Fuzzing, finding: FuzzFinding) -> str:
    backends = [one for one in found.backends if one.label in finding.cause.backends]
    with_conditions = f", with {listed(finding.cause.conditions)}" if finding.cause.conditions else ""
    title = f"{' + '.join(finding.cause.operators) or 'Any operator'}: {what(finding)}{with_conditions}"
    addressee = {"engine": "the engine's makers", "lockstep": "Lockstep's makers", "unknown": "whoever is at fault"}
    environment = [*(f"{release(one)}, as {one.backend}" for one in backends), f"onnx {found.onnx_version}", found.cpu]
    parts = [
        f"<!-- This draft is for {addressee[finding.owner]}, since {finding.evidence}. Check it first. -->",
        f"# {one_line(title)}",
        "## What happens",
        _fenced(finding.message),
        f"{side(finding)} {origin(finding)}".strip(),
        "## How to see it",
        "Run `python repro.py` beside the attached files. `model.onnx` holds this graph, and `inputs.npz` its inputs:",
        _fenced(finding.model),
        "## Environment",
        _fenced("\n".join(environment)),
        f"`versions.txt` lists all packages. Lockstep {found.lockstep_version} found this with random graphs.",
    ]
    return "\n\n".join(parts) + "\n"


def show(found: Fuzzing, console: Console) -> None:
    ordered = in_order(found.failing)
    header = ["backend", "fault", "operators", "with", "whose", *["since"] * any(one.origin for one in ordered)]
    table = Table(*(Column(one, overflow="fold") for one in header), box=None, header_style="dim", padding=(0, 1, 0, 1))
    for one in ordered[:_MOST_ROWS]:
        since = one.origin and f"{one.origin.first_bad}{'' if one.origin.last_good else ' or before'}"
        row = [who(one), what(one), operators(one, _MOST_OPERATORS), conditions(one), OWNERS[one.owner], since or ""]
        table.add_row(*map(plain, row[: len(header)]))
    if ordered:
        console.print(table)
        console.print(*[f" and {counted(ordered[_MOST_ROWS:])} more\n"] * (len(ordered) > _MOST_ROWS))
    console.print(plain(headline(found), {"good": "bold green", "bad": "bold red", "warn": "bold yellow"}[tone(found)]))
    console.print(plain(extent(found)))
    for note in remarks(found):
        console.print(plain(f"Note: {note}", "dim"))
