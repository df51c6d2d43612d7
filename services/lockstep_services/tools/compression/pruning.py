"""Decides how many channels each group keeps within a budget: the same share everywhere, or what a search finds."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.channels import ChannelPruner, Group, find_groups
from lockstep_services.tools.compression.measures import ReferenceOutputs, count_macs
from lockstep_services.tools.compression.rows import Rows, Tensors

Widths = tuple[int, ...]
# The search that the `gym` setting turns on takes about this share of a group's channels in one move.
_MOVE = 1 / 8


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in model.parameters())


def allowed_widths(group: Group, multiple: int | None) -> list[int]:
    """Returns a group's widths from the widest down.

    Kernels work on 8 or 16 channels at once, so the widths between are hardly faster.
    """
    step = multiple or next((step for step in (16, 8) if group.width >= 4 * step), 2 if group.width > 8 else 1)
    step = math.lcm(step, len(group.ranked))
    return [group.width, *range((group.width - 1) // step * step, 0, -step)]


def _uniform(choices: Sequence[Sequence[int]], fits: Callable[[Widths], bool]) -> Widths:
    """Returns the widths that fit with about the same share everywhere.

    Each group moves on to its next width as the common share passes half way there.
    """
    moves = sorted(
        (-(wide + narrow) / widths[0], index, narrow)
        for index, widths in enumerate(choices)
        for wide, narrow in itertools.pairwise(widths)
    )

    def after(count: int) -> Widths:
        latest = {index: width for _, index, width in moves[:count]}
        return tuple(latest.get(index, widths[0]) for index, widths in enumerate(choices))

    widths = after(count := bisect.bisect_left(range(len(moves)), True, key=lambda count: fits(after(count))))
    # The last move may have gone far below the budget, which leaves room to take earlier ones back.
    for _, index, narrow in reversed(moves[: max(count - 1, 0)]):
        wider = (*widths[:index], choices[index][choices[index].index(narrow) - 1], *widths[index + 1 :])
        if widths[index] == narrow and fits(wider):
            widths = wider
    return widths


def _search(choices: Sequence[Sequence[int]], trial: Callable[[Widths], tuple[float, int]], budget: float) -> None:
    """Takes the move that adds the least squared error for what it saves, again and again.

    A move's price seldom falls as others are made, so only the cheapest is tried anew.
    """
    widths = tuple(some[0] for some in choices)
    error, cost = trial(widths)
    queue = [(-math.inf, index) for index in range(len(choices))]
    while cost > budget and queue:
        _, index = heapq.heappop(queue)
        if not (narrower := [width for width in choices[index] if width < widths[index]]):
            continue
        wanted = widths[index] - choices[index][0] * _MOVE
        moved = (*widths[:index], min(narrower, key=lambda width: abs(width - wanted)), *widths[index + 1 :])
        new_error, new_cost = trial(moved)
        # What a move saves beyond the budget earns it nothing.
        price = (new_error**2 - error**2) / max(cost - max(new_cost, budget), 1e-9)
        if not queue or price <= queue[0][0] or math.isnan(price):
            widths, error, cost = moved, new_error, new_cost
        heapq.heappush(queue, (price, index))


def prune(
    model: Any, example: Tensors, rows: Rows, settings: Mapping[str, Any], progress: Callable[[str], None]
) -> tuple[Any, dict[str, list[int]], list[dict[str, Any]]]:
    """Returns a narrower copy of the model, the channels that it lost, and each group's widths."""
    progress("finding the channels that go together")
    if not (groups := find_groups(model, example)):
        raise Unsupported("it has no convolution or dense layer whose channels can be cut")
    pruner, budget = ChannelPruner(model, example, groups, rows), settings["budget"]
    choices = [allowed_widths(group, settings["channel_multiple"]) for group in groups]

    def cost_of(narrowed: Any) -> int:
        return count_macs(narrowed, example) if budget["of"] == "macs" else weight_bytes(narrowed)

    whole = cost_of(model)
    limit = budget["amount"] * (whole if budget["is_share"] else 1)
    least = cost_of(pruner.narrowed([some[-1] for some in choices], refit=False))
    if least > limit:
        unit = "MACs" if budget["of"] == "macs" else "bytes"
        raise Unsupported(
            f"the budget is {limit:,.0f} {unit}, and pruning gets no lower than {least:,}, {least / whole:.1%} of all"
        )
    widths = _uniform(choices, lambda widths: cost_of(pruner.narrowed(widths, refit=False)) <= limit)
    if settings["gym"]:
        reference, tried = ReferenceOutputs(model, rows).require("the gym"), dict[Widths, tuple[float, int]]()

        def trial(widths: Widths) -> tuple[float, int]:
            if widths not in tried:
                narrowed = pruner.narrowed(widths)
                error, cost = tried[widths] = reference.error(narrowed), cost_of(narrowed)
                progress(f"gym, trial {len(tried)}: error {error:.3g} at {cost / whole:.0%}")
            return tried[widths]

        # The uniform choice competes too.
        trial(widths)
        _search(choices, trial, limit)
        widths = min((one for one, (_, cost) in tried.items() if cost <= limit), key=tried.__getitem__)
    table = [{"name": g.name, "before": g.width, "after": width} for g, width in zip(groups, widths, strict=True)]
    return pruner.narrowed(widths), pruner.dropped(widths), table
