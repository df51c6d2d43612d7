"""Parses `--rng NAME:DISTRIBUTION(...)`, which names a method of NumPy's RandomState. It is never evaluated."""

import ast
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep._base.errors import UsageError, choices

_DISTRIBUTIONS = (
    "beta", "binomial", "chisquare", "choice", "exponential", "gamma", "geometric", "gumbel", "laplace", "logistic",
    "lognormal", "normal", "poisson", "randint", "random", "random_sample", "rayleigh", "standard_cauchy",
    "standard_exponential", "standard_gamma", "standard_normal", "standard_t", "triangular", "uniform", "weibull",
    "zipf",
)  # fmt: skip
# They take their sizes as arguments.
_SYNONYMS = {"rand": "random_sample", "randn": "standard_normal"}
_LONGEST_TEXT = 2000
_FORM = "write NAME:DISTRIBUTION(NUMBERS), as in label:randint(low=0,high=1000,size={})"


@dataclass(frozen=True)
class Distribution:
    text: str
    method: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


def _is_size(node: ast.expr) -> bool:
    inner = node.value if isinstance(node, ast.Starred) else node
    return isinstance(inner, ast.Dict) and not inner.keys


def _numbers(node: ast.expr) -> Any:
    value = ast.literal_eval(node)
    if not all(isinstance(part, int | float) for part in (value if isinstance(value, list | tuple) else [value])):
        raise ValueError
    return value


def _parse(text: str, call_text: str) -> Distribution:
    try:
        call = ast.parse(call_text.strip(), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        arguments = tuple(_numbers(node) for node in call.args if not _is_size(node))
        keywords = {str(word.arg): _numbers(word.value) for word in call.keywords if not _is_size(word.value)}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(f"--rng {text}: {_FORM}") from None
    if (method := _SYNONYMS.get(call.func.id, call.func.id)) not in _DISTRIBUTIONS:
        raise UsageError(f"--rng {text}: there is no such distribution: {choices(method, _DISTRIBUTIONS)}")
    if "size" in keywords or (call.func.id in _SYNONYMS and arguments):
        raise UsageError(f"--rng {text}: the size is the input's shape, so write {{}} for it or leave it out")
    return Distribution(text, method, arguments, keywords)


def parse_distributions(texts: Iterable[str]) -> dict[str, Distribution]:
    """Returns the distributions by input. Each text holds one or more, with semicolons between them."""
    found = {}
    for entry in filter(None, (entry.strip() for text in texts for entry in text.split(";"))):
        # A name may hold colons, and a call holds none.
        parts = re.fullmatch(r"(.+):([^:]*)", entry, re.DOTALL)
        if not parts or len(entry) > _LONGEST_TEXT:
            raise UsageError(f"--rng {entry[:80]}: {_FORM}")
        if parts[1] in found:
            raise UsageError(f"--rng {entry}: {parts[1]} is given twice")
        found[parts[1]] = _parse(entry, parts[2])
    return found
