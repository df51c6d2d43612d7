"""Prints the results, and says whether they meet the targets."""

from collections import Counter
from collections.abc import Sequence

from peers import RELEASE
from results import DEFAULT, Result

_LEAST_SHARE, _LEAST_SHARE_IN_EACH, _LEAST_NAMED = 0.96, 0.9, 0.9


def _count(results: Sequence[Result], judge: str) -> int:
    return sum(result.mismatches.get(judge, False) for result in results)


def _print_table(title: str, counted: str, results: Sequence[Result], groupings: Sequence[str]) -> None:
    judges = [*dict.fromkeys(judge for result in results for judge in result.mismatches)]

    def print_row(name: str, some: Sequence[Result]) -> None:
        cells = (f"{_count(some, judge)} ({_count(some, judge) / len(some):.1%})" for judge in judges)
        print(f"| {name} | {len(some)} | {' | '.join(cells)} |")

    if results:
        print(f"\n| {title} | {counted} | {' | '.join(judges)} |\n|{'---|' * (2 + len(judges))}")
        for grouping in groupings:
            for name in sorted({getattr(result, grouping) for result in results}):
                print_row(name, [result for result in results if getattr(result, grouping) == name])
        print_row("all", results)


def _print_list(title: str, results: Sequence[Result]) -> None:
    print(f"\n{title}: {len(results)}")
    for result in results:
        judges = ", ".join(judge for judge, found in result.mismatches.items() if found) or "none"
        error = "" if result.rel_rms is None else f"rel_rms {result.rel_rms:.2g}; "
        error += f"the worst layer is off by {result.ulps:.2g} ulps, {result.excess:.2g} of its limit; "
        is_listed = result.mismatches and not (result.bug and result.is_identical)
        print(f"  {result.title}{f' ({error}mismatch for: {judges})' if is_listed else ''}")
        for line in filter(None, [result.failure, *result.differences, result.command]):
            print(f"    {line}")


def _print_bugs(planted: Sequence[Result]) -> dict[str, bool]:
    bugs = [result for result in planted if result.mismatches and not result.is_identical]
    failed = [result for result in planted if result.failure]
    lost = [bug for bug in bugs if bug.mismatches.get(RELEASE) and not bug.mismatches[DEFAULT]]
    kinds, models = (len({getattr(bug, name) for bug in bugs}) for name in ("kind", "model"))
    print(f"\n{len(bugs)} bugs of {kinds} kinds in {models} models")
    _print_table("bugs found", "planted", bugs, ["kind", "precision"])
    _print_list("Left out, since every output is bit-identical", [one for one in planted if one.is_identical])
    _print_list("Bugs that did not run", failed)
    _print_list("Bugs that the default misses", [bug for bug in bugs if not bug.mismatches[DEFAULT]])
    _print_list(f"Bugs that {RELEASE} finds and the default misses", lost)
    found = [bug for bug in bugs if bug.mismatches[DEFAULT]]
    unnamed = [bug for bug in found if not bug.names_the_node]
    _print_list(f"Of the {len(found)} that are found, those for which no node or another is named", unnamed)
    by_precision = {name: [bug for bug in bugs if bug.precision == name] for name in ("float16", "int8")}
    return {
        **{
            f"the default finds {_LEAST_SHARE_IN_EACH:.0%} in {name}": _count(some, DEFAULT)
            >= _LEAST_SHARE_IN_EACH * len(some)
            for name, some in by_precision.items()
        },
        f"the node is named for {_LEAST_NAMED:.0%}": len(unnamed) <= (1 - _LEAST_NAMED) * len(found),
        "every bug runs": not failed,
        f"the default finds {_LEAST_SHARE:.0%} of the bugs": _count(bugs, DEFAULT) >= _LEAST_SHARE * len(bugs),
        f"the default finds every bug that {RELEASE} finds": not lost,
    }


def _print_engines(tried: Sequence[Result]) -> dict[str, bool]:
    compared = [result for result in tried if result.mismatches]
    alarms = [result for result in compared if result.mismatches[DEFAULT]]
    for part, title in (("engines", "the models"), ("random", "random graphs")):
        some = [result for result in compared if result.part == part]
        title = f"mismatches between right engines on {title} ({len({result.model for result in some})})"
        _print_table(title, "comparisons", some, ["kind", "precision"])
    failures = Counter((one.kind, one.failure.partition("\n")[0][:110]) for one in tried if one.failure)
    print(f"\nNo comparison, since an engine refused or failed: {failures.total()}")
    for (engine, failure), count in sorted(failures.items()):
        print(f"  {count} × {engine}, {failure}")
    _print_list("Mismatches between right engines, each a false alarm or an engine's fault", alarms)
    _print_list("Comparisons between right engines that are undecided", [one for one in compared if one.is_undecided])
    _print_list("Comparisons in which layers were left out", [one for one in compared if one.checked_share < 1])
    return {"no mismatch between right engines": not alarms}


def print_results(results: Sequence[Result]) -> bool:
    bugs, others = ([one for one in results if (one.part == "bugs") == wanted] for wanted in (True, False))
    targets = (_print_bugs(bugs) if bugs else {}) | (_print_engines(others) if others else {})
    print()
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    return all(targets.values())
