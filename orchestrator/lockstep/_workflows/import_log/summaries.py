"""Finds and parses the summary that a board's log ends with: a value as Python prints it. Nothing is evaluated."""

import ast
import math
import re
from pathlib import Path
from typing import Any

from lockstep._base.errors import UsageError

_CONSTANTS = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "true": True, "false": False, "null": None}
# This matches types that print as a call around a plain value, such as np.float64(1.5) and tensor([1, 2],
# dtype=torch.int8).
_WRAPPERS = re.compile(r"(float|u?int|bool|str)[0-9_]*|array|tensor|Decimal|OrderedDict|defaultdict|Counter|deque")
# This matches what a console adds after the program has ended: prompts, with whatever was typed at them.
_PROMPT = re.compile(
    r"([^\s,'\"\]})][^'\"{]*?)?[#$%>❯](\s.*)?|[➜┌╭].*|exit|logout|Connection to .* closed\.?|Script done.*"
)
_MOST_ENDS_TRIED = 20


class _Plain(ast.NodeTransformer):
    """Rewrites a printed value's syntax tree into plain literals."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self.visit_Name(ast.Name(node.attr.rstrip("_")))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func).rpartition(".")[2]
        if not _WRAPPERS.fullmatch(name) or not node.args:
            return node
        value = ast.literal_eval(self.visit(node.args[-1]))
        return ast.Constant(dict(value) if name == "OrderedDict" else value)  # type: ignore[arg-type]


def _parsed(text: str) -> Any:
    text = re.sub(r"(?<=defaultdict\()<[^>]*>|(?<=grad_fn=)<[^>]*>", "None", text.replace("\N{NO-BREAK SPACE}", " "))
    try:
        return ast.literal_eval(_Plain().visit(ast.parse(text, mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _is_only_prompts(text: str) -> bool:
    return all(_PROMPT.fullmatch(line.strip()) for line in text.split("\n") if line.strip())


def find_summary(tail: str, path: Path) -> tuple[str, str, Any]:
    """Returns the text before the summary, the summary's own text, and its value."""
    closings = [closing.end() for closing in re.finditer(r"[\]})]", tail)][-_MOST_ENDS_TRIED:]
    for end in (end for end in reversed(closings) if _is_only_prompts(tail[end:])):
        for start in re.finditer(r"^[^\S\n]*(?=[{\[(]|(OrderedDict|defaultdict)\()", tail[:end], re.MULTILINE):
            if (value := _parsed(text := tail[start.end() : end])) is not None:
                return tail[: start.start()].strip("\n"), text, value
    raise UsageError(f"{path} does not end with a Python literal, such as {{'avg': 1.5}}, or is truncated")
