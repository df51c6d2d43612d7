"""Words what differs from one scenario to another, for every form of the report."""

import json
from dataclasses import dataclass

from lockstep._base.text import shape_text
from lockstep._config.scenarios import GENERATE, LATENCY, THROUGHPUT
from lockstep._render import mixes, ratios, times
from lockstep._render.wording import figure, percent, table
from lockstep._schema.measurements import Generation, Throughput
from lockstep._schema.report import Case, Result

_Rows = list[list[str]]


@dataclass(frozen=True)
class Words:
    # This is the unit of the figure that stands first, if that is a rate.
    rate_unit: str = ""
    samples_title: str = "every call, ms"
    # The work of one of these is counted.
    call: str = "call"


_WORDS = {
    THROUGHPUT: Words("samples/s", "every turn, ms for a sample"),
    GENERATE: Words("tokens/s", "every step, ms", "step"),
}


def words(case: Case) -> Words:
    return _WORDS.get(case.scenario, Words(call="request" if case.mix else "call"))


def series_title(case: Case) -> str:
    """Names a series of such cases over time."""
    return f"{case.name} ({case.measure})" if case.measure != LATENCY else case.name


def threads_of(case: Case) -> int | None:
    return next((result.threads for result in case.results if result.threads), None)


def setting(case: Case) -> str:
    parts = [f"{spec.name} {shape_text(spec.shape)}" for spec in case.inputs[:3]]
    if case.scenario == GENERATE and len(case.inputs) == 2:
        (batch, length), (_, new) = (spec.shape for spec in case.inputs)
        parts = [f"batch {batch}", f"{length} prompt tokens", f"{new} new"]
    if len(case.inputs) > 3:
        parts.append("...")
    if case.mix:
        parts = [mixes.setting(case.mix), *([f"batch {case.batch_size}"] if case.batch_size else [])]
    if case.scenario == THROUGHPUT:
        parts.insert(0, case.measure)
    if threads := threads_of(case):
        parts.append(f"{threads} thread{'s' if threads > 1 else ''}")
    return ", ".join(parts)


def time_title(case: Case) -> str:
    return f"ms a {words(case).call}"


def main_title(case: Case) -> str:
    """Names the figure that stands first."""
    return words(case).rate_unit or time_title(case)


def main_figure(case: Case, result: Result) -> str:
    if result.throughput and result.throughput.upper_per_s:
        return f"{figure(result.throughput.samples_per_s)}–{figure(result.throughput.upper_per_s)}"
    rate = times.shown_rate(case, result)
    return figure(rate if rate is not None else times.shown_ms(case, result))


def with_unit(case: Case, result: Result) -> str:
    return f"{shown} {words(case).rate_unit or 'ms'}" if (shown := main_figure(case, result)) else ""


def _best_set_ups(found: dict[str, Throughput]) -> _Rows:
    has_limit = any(one.max_latency_ms for one in found.values())
    rows = [["best set-up", "instances", "threads", "batch", "p50 ms", "p99 ms", "requests" if has_limit else "calls"]]
    for label, one in found.items():
        sizes = map(str, (one.instances, one.threads, one.batch_size))
        rows.append([label, *sizes, figure(one.p50_ms), figure(one.p99_ms), f"{one.requests:,}"])
    return rows


def _search(found: dict[str, Throughput]) -> _Rows:
    rows = [["set-ups tried", "instances", "threads", "batch", "samples/s", "p50 ms", "peak MB", "frontier"]]
    for label, throughput in found.items():
        for one in sorted(throughput.set_ups, key=lambda one: one.p50_ms):
            sizes = map(str, (one.instances, one.threads, one.batch_size))
            figures = map(figure, (one.samples_per_s, one.p50_ms, one.peak_rss_mb))
            rows.append([label, *sizes, *figures, "yes" if one.on_frontier else ""])
    return rows


def _generation_tables(case: Case, found: dict[str, Generation]) -> dict[str, _Rows]:
    each = found.values()
    first = {
        "first token ms": [figure(times.shown_first_token_ms(case, one)) for one in case.results if one.generation],
        ratios.TITLE: [ratios.speed(one.first_token_vs_reference) for one in each],
    }
    later = {
        "step ms, p10": [figure(one.token_ms.get("p10")) for one in each],
        **{name: [figure(one.token_ms.get(name)) for one in each] for name in ("p50", "p90", "p99")},
        "of bandwidth": ["" if one.bandwidth_share is None else percent(one.bandwidth_share) for one in each],
    }
    return {"The first token": table("backend", [*found], first), "The later tokens": table("backend", [*found], later)}


def tables(case: Case, *, verbose: bool = True) -> dict[str, _Rows]:
    """Returns each further table under its title. The first row is the header."""
    if served := {result.label: result.throughput for result in case.results if result.throughput}:
        search = {"The search, with a full queue": _search(served)} if verbose else {}
        return {"The best set-ups, measured afresh": _best_set_ups(served), **search, **mixes.tables(case)}
    generated = {result.label: result.generation for result in case.results if result.generation}
    return _generation_tables(case, generated) if generated else mixes.tables(case)


def _parting(found: Generation) -> str:
    if not (parting := found.parting):
        return ""
    place = f"new token {parting.step + 1}" + (f" of row {parting.row + 1}" if parting.row else "")
    gap = "" if parting.gap is None else f" (the two logits are {parting.gap:.2g} apart)"
    return f", parting at {place}, {'a tie' if parting.is_tie else 'which is no tie'}{gap}"


def texts(case: Case) -> list[str]:
    """Lists what each backend wrote. Those with the same text share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for result in case.results:
        if found := result.generation:
            groups.setdefault((found.text, _parting(found)), []).append(result.label)
    return [
        f"text of {', '.join(labels)}{parting}: {json.dumps(text, ensure_ascii=False)}"
        for (text, parting), labels in groups.items()
    ]
