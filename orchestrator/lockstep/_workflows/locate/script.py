"""Writes `repro.py`, the script that shows a culprit with the engines alone."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from lockstep._schema.report import Result
from lockstep_common.manifest import EngineManifest


@dataclass(frozen=True)
class Side:
    """Describes how the script runs one of the two backends."""

    label: str
    package: str | None
    version: str | None
    # This names its file of outputs.
    saved: str | None
    # This is the name of the function that runs it, as the script has it.
    function: str = "None"
    settings: Mapping[str, object] = field(default_factory=dict)
    source: str = ""


def direct_source(engine: EngineManifest | None) -> str:
    """Returns the function in an engine's `direct.py`, which takes an ONNX file as the engine's own users do."""
    path = engine and engine.folder / "direct.py"
    if not path or not path.exists():
        return ""
    text = path.read_text(encoding="utf-8")
    [function] = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    for argument in function.args.args:
        argument.annotation = None
    function.returns = None
    body = text.splitlines()[function.body[0].lineno - 1 : function.end_lineno]
    return "\n".join([ast.unparse(function).partition("\n")[0], *body])


def side_for(
    result: Result, engine: EngineManifest | None, saved: str | None, source: str, dims: Mapping[str, int]
) -> Side:
    """Describes a backend that is run by `source` where there is one, and else by its export."""
    package = engine.package if engine else None
    version = result.packages.get(package or "", result.version)
    if source:
        settings = {"options": result.options, "threads": result.threads or 0, "dims": dict(dims)}
        return Side(result.label, package, version, saved, source[4:].partition("(")[0], settings, source)
    if result.export:
        return Side(result.label, package, version, saved, "run_export", {"folder": Path(result.export).name})
    return Side(result.label, package, version, saved)


def write_script(sides: Sequence[Side], limits: Mapping[str, float], holds_user_data: bool) -> str:
    templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["literal"] = ascii  # Names come from models, and must stay text.
    return templates.from_string(Path(__file__).with_name("repro.py.jinja").read_text(encoding="utf-8")).render(
        sides=sides,
        holds_user_data=holds_user_data,
        limits=dict(limits),
        functions=[*dict.fromkeys(side.source for side in sides if side.source)],
        uses_exports=any(side.function == "run_export" for side in sides),
    )
