"""Says which backends agree with which. Any engine can be wrong, so none is called wrong."""

from collections.abc import Collection, Sequence

from lockstep._base.text import listed


def agreeing_groups(labels: Sequence[str], agreeing: Collection[frozenset[str]]) -> list[list[str]]:
    """Returns groups in which every pair agrees, the largest first."""
    groups: list[list[str]] = []
    for label in labels:
        home = next((group for group in groups if all(frozenset((label, other)) in agreeing for other in group)), None)
        if home is None:
            groups.append([label])
        else:
            home.append(label)
    return sorted(groups, key=len, reverse=True)


def describe_split(groups: Sequence[list[str]], anchor: str | None) -> str:
    """Says which groups differ from the main one. `anchor` names the expected outputs, which outrank any majority."""
    main = next((group for group in groups if anchor in group), groups[0])
    sentences = []
    for group in groups:
        if group is not main:
            verb, together = ("differ", " (they agree with each other)") if len(group) > 1 else ("differs", "")
            sentences.append(f"{listed(group)} {verb} from {listed(main)}{together}")
    return "; ".join(sentences)
