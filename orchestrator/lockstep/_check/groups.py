"""Says which backends agree with which. Any engine can be wrong, so none is called wrong."""

from collections.abc import Collection, Mapping, Sequence

from lockstep._base.diagnostics import Diagnostic, Finding


def agreeing_groups(
    labels: Sequence[str], agreeing: Collection[frozenset[str]], engines: Mapping[str, str]
) -> list[list[str]]:
    """Returns groups in which every pair agrees. That of the most engines comes first, or else the first label's."""
    groups: list[list[str]] = []
    for label in labels:
        home = next((group for group in groups if all(frozenset((label, other)) in agreeing for other in group)), None)
        if home is None:
            groups.append([label])
        else:
            home.append(label)
    # Backends of one engine share its faults, and so have one vote.
    return sorted(groups, key=lambda group: -len({engines.get(label) or label for label in group}))


def mismatches(groups: Sequence[list[str]], anchor: str | None) -> list[Diagnostic]:
    """Says which groups differ from the main one. `anchor` names the expected outputs, which outrank any majority."""
    main = next((group for group in groups if anchor in group), groups[0])
    return [Finding.MISMATCH.of(*group, others=main) for group in groups if group is not main]
