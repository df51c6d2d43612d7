"""Names a case after its model. Earlier releases named a factory's case after its file."""

import re
from pathlib import Path
from typing import NamedTuple

from lockstep._config.values import FUNCTION_IN_FILE, file_of, is_file_name


class FactoryName(NamedTuple):
    stem: str
    function: str
    # This is what a sweep or a command has added, such as " batch=8".
    rest: str


def case_name(model: str) -> str:
    if not is_file_name(model):
        return model.partition(":")[2].partition("@")[0]
    factory = FUNCTION_IN_FILE.fullmatch(model)
    return factory[2] if factory else file_of(model).stem


def factory_name(name: str, model: str) -> FactoryName | None:
    """Takes apart the name that any release gives a factory's case. Returns None for all other names."""
    if not (factory := FUNCTION_IN_FILE.fullmatch(model)):
        return None
    stem, function = Path(factory[1]).stem, factory[2]
    forms = "|".join(map(re.escape, (f"{stem}:{function}", function, stem)))
    found = re.fullmatch(f"(?:{forms})((?::? .*)?)", name, re.DOTALL)
    return FactoryName(stem, function, found[1]) if found else None


def name_with_file(name: str, model: str) -> str:
    """Returns a name that tells a factory from its namesake in another file."""
    parts = factory_name(name, model)
    return f"{parts.stem}:{parts.function}{parts.rest}" if parts and name == parts.function + parts.rest else name


def former_name(name: str, model: str) -> str:
    """Returns the name that earlier releases gave the case."""
    parts = factory_name(name, model)
    return parts.stem + parts.rest if parts else name
