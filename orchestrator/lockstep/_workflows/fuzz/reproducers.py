"""Makes the files with which someone else can see a fault."""

import contextlib
from pathlib import Path

import onnx

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import write_npz
from lockstep._engines.discovery import engines, family_of
from lockstep._fuzz.faults import Fault, Outcome
from lockstep._fuzz.oracle import Oracle
from lockstep._fuzz.sample import Sample
from lockstep._output.folders import files_below
from lockstep._schema.fuzzing import Owner
from lockstep._workflows.fuzz.bench import Bench
from lockstep._workflows.locate.script import Side, direct_source, write_script

_MOST_PRINTED_VALUES = 12


def model_text(sample: Sample) -> str:
    """Returns the graph in ONNX's text syntax, without the values of its larger constants."""
    model = sample.model()
    for tensor in [*model.graph.initializer]:
        if sample.values[tensor.name].size > _MOST_PRINTED_VALUES:
            model.graph.value_info.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            model.graph.initializer.remove(tensor)
    return onnx.printer.to_text(model)


def _side(bench: Bench, label: str, sample: Sample, outcome: Outcome, folder: Path, *, is_direct: bool) -> Side:
    """Saves a backend's outputs, and its export if the engine's own API cannot stand for it."""
    name, described, backend = (
        f"backend-{bench.labels.index(label) + 1}",
        bench.description(label),
        bench.backend(label),
    )
    engine = engines().get(family_of(described.engine))
    package = engine.package if engine else None
    version, saved = described.packages.get(package or "", described.version), None
    if not isinstance(outcome, BackendFailure):
        write_npz(folder / (saved := f"outputs-{name}.npz"), outcome)
    is_plain = bench.plan.spec.timing.device == "cpu" and not (backend.files or "pipeline" in backend.options)
    if is_direct and is_plain and (source := direct_source(engine)):
        settings = {"options": dict(bench.builds[label].options), "threads": bench.builds[label].threads, "dims": {}}
        return Side(label, package, version, saved, source[4:].partition("(")[0], settings, source)
    if saved:
        with contextlib.suppress(BackendFailure):
            bench.worker(backend).open(bench.model_for(label, sample), sample.inputs).export(folder / name)
            return Side(label, package, version, saved, "run_export", {"folder": name})
    return Side(label, package, version, saved)


def reproducer(bench: Bench, fault: Fault, sample: Sample, outcome: Outcome, owner: Owner) -> dict[str, bytes]:
    """Returns the files by their names. `outcome` is the suspect's."""
    with scratch_folder() as folder:
        onnx.save(sample.model(), folder / "model.onnx")
        write_npz(folder / "inputs.npz", sample.inputs)
        write_npz(folder / "outputs-expected.npz", sample.expected)
        first, wanted = Side("expected", None, None, "outputs-expected.npz"), sample.expected
        if not fault.is_sided and not isinstance(theirs := bench.run(fault.witness, sample), BackendFailure):
            is_direct = not bench.builds[fault.witness].schedules
            first, wanted = _side(bench, fault.witness, sample, theirs, folder, is_direct=is_direct), dict(theirs)
        is_direct = owner == "engine" or not (bench.builds[fault.label].schedules or bench.is_rewritten(fault.label))
        second = _side(bench, fault.label, sample, outcome, folder, is_direct=is_direct)
        limits = Oracle(sample).limits({} if isinstance(outcome, BackendFailure) else outcome, wanted)
        (folder / "repro.py").write_text(write_script([first, second], limits, False), encoding="utf-8")
        packages = sorted(bench.description(fault.label).packages.items())
        (folder / "versions.txt").write_text("".join(f"{name}=={version}\n" for name, version in packages), "utf-8")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files_below(folder)}
