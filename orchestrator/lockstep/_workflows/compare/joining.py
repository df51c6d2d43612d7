"""Pairs the cases of two reports."""

from collections.abc import Callable, Sequence

from lockstep._config.case_names import factory_name, former_name
from lockstep._schema.report import Case

_Key = Callable[[Case], object]


def _name(case: Case) -> str:
    return case.name


def _factory(case: Case) -> object:
    return factory_name(case.name, case.model)


def _name_and_factory(case: Case) -> object:
    return case.name, _factory(case)


def _former_name(case: Case) -> str:
    return former_name(case.name, case.model)


# Each pair gives the keys of the old case and of the new one. The surest match comes first.
_KEYS: tuple[tuple[_Key, _Key], ...] = (
    (_name_and_factory, _name_and_factory),
    (_factory, _factory),
    (_name, _name),
    (_name, _former_name),
    (_former_name, _name),
)


def joined(old: Sequence[Case], new: Sequence[Case]) -> tuple[list[tuple[Case, Case | None]], list[Case]]:
    """Returns each old case with its successor, and then the cases that only the new report has."""
    left, successors = dict(enumerate(new)), dict[int, Case]()
    for old_key, new_key in _KEYS:
        places = {new_key(case): place for place, case in reversed(left.items())}
        for index, case in enumerate(old):
            if index not in successors and (key := old_key(case)) and key in places:
                successors[index] = left.pop(places.pop(key))
    return [(case, successors.get(index)) for index, case in enumerate(old)], [*left.values()]
