"""Words figures and remarks for people to read, the same in every form of the report."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lockstep._base.diagnostics import Caution, Finding, Undecided, of_kind
from lockstep._base.errors import FINDING, OK
from lockstep._base.text import listed, one_line
from lockstep._render.sentences import sentence
from lockstep._render.summaries import MISSING, in_summary
from lockstep._schema.location import Location, Node, NodeErrors
from lockstep._schema.outcome import case_code
from lockstep._schema.report import Case, Report, Result
from lockstep._schema.verdicts import VERDICTS

TO_FIND_LAYERS = "To find the slower layers:"
_MOST_NODES_NAMED = 5
_FIXED = (Caution.FIXED_SIZE, Undecided.NO_SECOND_SIZE)


def figure(value: float | None) -> str:
    """Formats a number with three significant digits, and without an exponent."""
    if value is None:
        return ""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value > 0 else 0}f}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def error_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"


def worst_error(result: Result) -> float | None:
    return max((output.rel_rms for output in result.outputs if output.rel_rms is not None), default=None)


def shown_error(case: Case, result: Result) -> str:
    return "" if check(case, result) == "reference" else error_figure(worst_error(result))


def time_by_kind(result: Result) -> list[tuple[str, float, float]]:
    """Returns each kind of operator with its milliseconds and its share, the slowest first."""
    totals: dict[str, float] = defaultdict(float)
    for operator in result.profile:
        totals[operator.kind] += operator.ms
    whole = sum(totals.values()) or 1
    return sorted(((kind, ms, ms / whole) for kind, ms in totals.items()), key=lambda row: -row[1])


def check(case: Case, result: Result) -> str:
    if result.status != "ok":
        return result.status
    if result.label == case.reference and case.agreement:
        return "reference"
    return {True: "agrees", False: "differs", None: "unchecked"}[result.agrees]


def table(corner: str, names: Sequence[str], columns: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Returns a header and a row for each name. Each column has a cell for each name, and an empty one is left out."""
    filled = [[heading, *cells] for heading, cells in columns.items() if any(cells)]
    return [[*row] for row in zip([corner, *names], *filled, strict=True)]


def accuracy_table(case: Case) -> list[list[str]]:
    """Returns a header and a row for each backend, or an empty list where there is nothing to show."""
    titles = {"metric": case.metric or "metric", "top1": "top-1", "top5": "top-5", "agreement": "top-1 as the first's"}
    found = {result.label: result.accuracy for result in case.results if result.accuracy}
    keys = [key for key in titles if any(getattr(one, key) is not None for one in found.values())]
    # Among five classes or fewer, the right one is always in the top five.
    widths = [math.prod(output.shape[1:]) for result in case.results for output in result.outputs]
    if "top5" in keys and widths and max(widths) <= 5:
        keys.remove("top5")

    def shown(key: str, value: float | None) -> str:
        return "" if value is None else f"{value:.6g}" if key == "metric" else f"{value:.2%}"

    rows = [
        [label, f"{one.samples:,}", *(shown(key, getattr(one, key)) for key in keys)] for label, one in found.items()
    ]
    return [["backend", "samples", *(titles[key] for key in keys)], *rows] if keys else []


def loss_table(case: Case) -> list[list[str]]:
    """Returns a header and a row for each backend of another precision than the reference's."""
    found = {result.label: result.loss for result in case.results if result.loss}
    columns = {
        "precision": [f"{one.precision} against {one.against}" for one in found.values()],
        "loss, rel_rms": [error_figure(one.rel_rms) for one in found.values()],
    }
    return table("backend", [*found], columns) if found else []


def lossiest_layers(case: Case) -> list[str]:
    lines = []
    for result in case.results:
        if result.loss and result.loss.layers:
            layers = [f"{one.node!r} ({one.op_type}, {error_figure(one.rel_rms)})" for one in result.loss.layers]
            lines.append(f"{result.label} loses most in {listed(layers)}")
    return lines


def failure(result: Result) -> str:
    return f"{result.label}: {result.status}: {result.message}"


def findings(case: Case) -> list[str]:
    """Lists the differences, the evidence on who is wrong, and the failed gates."""
    lines = []
    differing = [pair for pair in case.agreement if pair.differences] if case.verdict == "mismatch" else []
    for pair in [pair for pair in differing if pair.labels[0] == case.reference] or differing:
        lines += [f"{pair.labels[1]} against {pair.labels[0]}, {difference}" for difference in pair.differences[:4]]
    return lines + case.evidence + case.findings


def undecided(case: Case) -> list[str]:
    """Lists what could not be told, apart from what the summary and the backends' own lines say."""
    found = (one for one in case.diagnostics if one.severity == "undecided" and one.kind not in MISSING)
    return [sentence(one) for one in found if not in_summary(case, one)]


def failing_warnings(case: Case) -> list[str]:
    return [sentence(one) for one in case.every_diagnostic if case.strict and one.severity == "warning"]


def problems(case: Case) -> list[str]:
    """Lists all that keeps a case from passing, beyond its summary."""
    failures = [failure(result) for result in case.results if result.status != "ok"]
    return failures + findings(case) + undecided(case) + failing_warnings(case)


def qualifiers(case: Case) -> list[str]:
    """Lists what must stand beside the verdict, since that alone would be read as a pass."""
    others = [one for one in case.diagnostics if one.kind not in VERDICTS]
    of_builds = of_kind(others, Finding.REWRITE_ON_ONE_BUILD, Finding.FALLBACK_ON_ONE_BUILD)
    applies = {
        "one build falls back": of_builds,
        "failed gate": [one for one in others if one.severity == "finding" and one not in of_builds],
        "undecided": [one for one in others if one.severity == "undecided"],
        "fails --strict": failing_warnings(case),
    }
    fixed = {name: size for one in of_kind(others, *_FIXED) for name, size in one.facts["sizes"].items()}
    return [words for words, found in applies.items() if found] + [f"{x} fixed at {n}" for x, n in fixed.items()]


def standing(case: Case) -> str:
    return ", ".join([case.verdict, *qualifiers(case)])


def circumstances(result: Result) -> dict[str, str]:
    facts = {
        "options": ", ".join(f"{name}={value}" for name, value in result.options.items()),
        "build": result.build,
        "schedules": result.schedules,
        "device": result.device,
        "launcher": result.launcher,
        "image": result.image_id,
        "machine": result.host and f"{result.host.cpu}, {result.host.kernel}",
        "CPUs": ",".join(map(str, result.cpuset)),
        "packages": ", ".join(f"{name} {version}" for name, version in result.packages.items()),
    }
    return {title: text for title, text in facts.items() if text}


def versions(results: Sequence[Result]) -> str:
    """Returns a reproducer's list of what was installed, with each backend's circumstances as comments."""
    lines = []
    for result in results:
        facts = {name: text for name, text in circumstances(result).items() if name != "packages"}
        lines += ["", f"# {result.label}", *(f"# {name}: {text}" for name, text in facts.items())]
        lines += [f"{name}=={version}" for name, version in result.packages.items()]
    return "".join(f"{one_line(line)}\n" for line in lines[1:])


def follow_ups(case: Case) -> dict[str, str]:
    """Returns the commands that look further into a case, keyed by the words that introduce them."""
    commands = {"To find the nodes at fault:": case.locate_command, TO_FIND_LAYERS: case.layers_command}
    return {words: shell_line(command) for words, command in commands.items() if command}


def _shell_word(word: str) -> str:
    if one_line(word) == word:
        return shlex.quote(word)
    return "$'" + one_line(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def shell_line(words: Sequence[str]) -> str:
    return " ".join(map(_shell_word, words))


def command(report: Report) -> str:
    return shell_line(report.command)


def node_title(node: Node | NodeErrors) -> str:
    return f"{node.name!r} ({node.op_type}, #{node.index})" if node.name else f"#{node.index} ({node.op_type})"


def location_remarks(found: Location) -> list[str]:
    lines = []
    if found.confirmed is not None:
        outcome = "shows the same" if found.confirmed else "does not show it, so it may depend on chance or on timing"
        lines.append(f"Run again from its files, the reduced model {outcome}.")
    if found.third_opinion:
        opinions = found.third_opinion.items()
        sides = [f"{'agrees with' if agrees else 'differs from'} {label}" for label, agrees in opinions]
        lines.append(f"ONNX's reference evaluator, which can be wrong too, {listed(sides)}.")
    if others := [*map(node_title, found.other_nodes)]:
        more = [f"{len(others) - _MOST_NODES_NAMED} more"] if len(others) > _MOST_NODES_NAMED else []
        opening = "Also differing" if found.nodes else "Differing"
        lines.append(f"{opening} on their own: {listed(others[:_MOST_NODES_NAMED] + more)}.")
    return lines + [f"note: {note}" for note in found.notes] + [f"It took {found.compiles} compiles."]


def tone(case: Case) -> str:
    """Gives the colour of a case's verdict. Only a case that was compared and has passed is good."""
    if (code := case_code(case)) == OK:
        return "good" if case.verdict == "agree" else "dim"
    return "bad" if code == FINDING else "warn"
