"""Holds the benchmark's three parts: planted bugs, right engines on the same models, and on random graphs."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from bugs import planted
from judging import Judges
from results import DEFAULT, Result

from lockstep._fuzz.focus import Focus
from lockstep._fuzz.generator import generate
from models import Subject

# All engines are right on these, so a mismatch is most likely a false one.
_COMMON = Focus(
    operators=frozenset(
        [
            *("Conv", "MatMul", "MaxPool", "AveragePool", "GlobalAveragePool", "Softmax", "LogSoftmax", "Transpose"),
            *(
                "BatchNormalization",
                "InstanceNormalization",
                "LayerNormalization",
                "Concat",
                "Reshape",
                "ArgMax",
                "TopK",
            ),
            *(
                "ReduceMean",
                "ReduceMax",
                "ReduceSum",
                "Add",
                "Sub",
                "Mul",
                "Div",
                "Greater",
                "Less",
                "Abs",
                "Sqrt",
                "Exp",
            ),
            *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Softplus", "Clip", "Erf"),
        ]
    ),
    avoided=frozenset(
        [
            "auto_pad",
            "ceil_mode",
            "dilations",
            "storage_order",
            "allowzero",
            "noop_with_empty_axes",
            "select_last_index",
        ]
    ),
    opsets=[17],
    dtypes={"float32": 1},
    most_steps=8,
    is_awkward=False,
)


def is_float16(seed: int) -> bool:
    return seed % 7 == 6


def random_graph(seed: int) -> onnx.ModelProto:
    return generate(seed, 0, replace(_COMMON, dtypes={"float16": 1}) if is_float16(seed) else _COMMON).model()


def planted_bugs(
    judges: Judges, subject: Subject, kinds: Sequence[str], per_kind: int, seed: int, folder: Path
) -> Iterator[Result]:
    """Runs each bug as a case of its own. Only the models of bugs that the default check misses are kept."""
    # A backend keeps its service from case to case only if its text stays the same.
    path = folder / "bug.onnx"
    name = f"{subject.name} {seed}" if seed else subject.name
    for number, bug in enumerate(planted(onnx.load(subject.path), name, kinds, per_kind)):
        onnx.save(bug.model, path)
        [result] = judges.judge("bugs", subject, [f"bug=onnxruntime:model={path}"])
        command = ""
        if not (result.is_identical or result.mismatches.get(DEFAULT)):
            kept = shutil.move(path, subject.path.with_name(f"bug-{number}-{bug.kind.replace(' ', '-')}.onnx"))
            command = result.command.replace(str(path), str(kept))
        path.unlink(missing_ok=True)
        is_named = result.node in bug.nodes
        yield replace(result, kind=bug.kind, bug=bug.description, command=command, names_the_node=is_named)


def _joined(seeds: Sequence[int], folder: Path) -> Subject:
    """Saves the graphs as one model, in which every name starts with its graph's seed."""
    joined, *others = (onnx.compose.add_prefix(random_graph(seed), _prefix(seed)) for seed in seeds)
    for model in others:
        joined.graph.MergeFrom(model.graph)
    onnx.save(joined, path := folder / f"{seeds[0]}-{len(seeds)}.onnx")
    return Subject(f"seeds {seeds[0]} to {seeds[-1]}", "float16" if is_float16(seeds[0]) else "float32", path)


def _prefix(seed: int) -> str:
    return f"g{seed}_"


def _judged_together(judges: Judges, seeds: Sequence[int], engines: Sequence[str], folder: Path) -> Iterator[Result]:
    """A model on which an engine fails, or leaves layers unchecked, is halved until the cause is alone."""
    graphs = {f"seed {seed}": _prefix(seed) for seed in seeds}
    results = judges.judge("random", _joined(seeds, folder), engines, graphs)
    failed = {one.kind for one in results if len(seeds) > 1 and (one.failure or not one.checked_share)}
    yield from (one for one in results if one.kind not in failed)
    for half in (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]) if failed else ():
        yield from _judged_together(judges, half, sorted(failed), folder)


def random_graphs(judges: Judges, seeds: range, engines: Sequence[str], together: int, root: Path) -> Iterator[Result]:
    """Runs up to `together` graphs as one model, since starting an engine takes far longer than one of them."""
    (folder := root / "graphs").mkdir(exist_ok=True)
    for is_half in (False, True):
        some = [seed for seed in seeds if is_float16(seed) == is_half]
        for start in range(0, len(some), together):
            yield from _judged_together(judges, some[start : start + together], engines, folder)
