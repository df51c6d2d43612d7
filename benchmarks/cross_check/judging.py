"""Runs one case, and has every judge compare each backend's outputs with the reference's."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from peers import Peer
from results import DEFAULT, Result

from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import parse_backends
from lockstep._models.fetching import fetch_model
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.case_run import CaseRun
from lockstep._runtime.pool import ServicePool
from lockstep._workload.making import workload_for
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import set_sha256
from models import Subject

REFERENCE = "onnxruntime"
SETTINGS = RunSettings("local")
QUIET = Progress(quiet=True)
# For int8, this is one step of a value that spans a quarter of the range.
_ULPS = {"float32": 2.0**-23, "float16": 2.0**-10, "int8": 2.0**-6}


def _hashes(backend: BackendRun) -> set[tuple[int, str]]:
    return {(answer.input_set, set_sha256(answer.outputs)) for answer in backend.answers}


@dataclass(frozen=True)
class Judges:
    pool: ServicePool
    peers: Mapping[str, Peer]

    def workload(self, subject: Subject, backends: Sequence[str]) -> Workload:
        spec = subject.spec().updated(backends=parse_backends([REFERENCE, *backends]), warmup=0, iterations=1)
        spec = spec.updated(records_noise=False)
        return workload_for(spec, fetch_model(spec, self.pool, QUIET), self.pool)

    def judge(
        self, part: str, subject: Subject, backends: Sequence[str], graphs: Mapping[str, str] | None = None
    ) -> list[Result]:
        """Runs the reference and `backends`. Each of `graphs` has a result of its own, and starts its names so."""
        workload, verdicts = self.workload(subject, backends), dict[str, dict[str, list[str]]]()
        run = CaseRun(workload.spec)

        def ask_peers(_: object) -> None:
            reference, *others = run.backends
            opener = reference.opener
            probe = functools.cache(lambda x, index: opener.probe([x], opener.workload.input_sets[index]).get(x))
            for other in (other for other in others if reference.is_running and other.is_running):
                verdicts[other.label] = {name: x.differing(reference, other, probe) for name, x in self.peers.items()}

        run.run(workload, workload.spec.backends, self.pool, QUIET, SETTINGS, after_timing=ask_peers)
        results = []
        for other in run.backends[1:]:
            text = other.backend.text
            command = subject.command([REFERENCE, text if other.label == text else f"{other.label}={text}"])
            for name, prefix in (graphs or {subject.name: ""}).items():
                result = Result(part, name, subject.precision, other.label, command=command)
                results.append(_filled(result, run, other, prefix, verdicts.get(other.label, {})))
        return results


def _filled(result: Result, run: CaseRun, other: BackendRun, prefix: str, peers: Mapping[str, list[str]]) -> Result:
    """Fills in how a backend compares with the reference, in the outputs and nodes whose names start with `prefix`."""
    reference, check = run.backends[0], run.check
    assert check
    if failure := reference.failure or other.failure:
        whose = "the reference: " if reference.failure else ""
        return replace(result, failure=f"{whose}{failure.status}: {failure.message}")
    pair = next(pair for pair in check.pairs if tuple(pair.labels) == (reference.label, other.label))
    layers = check.layers[other.label]
    faults = [x for label in pair.labels for x in check.layers[label].faults if x.tensor.startswith(prefix)]
    outputs = [x for x in check.outputs[other.label] if x.name.startswith(prefix)]
    differences = [*pair.differences]
    if prefix:
        differences = [f"{x.name}: {x.difference}" for x in outputs if x.difference]
        differences += [f"{x.node}: {x.excess:.3g} times the limit, {x.worst}" for x in faults]
    differs = pair.agrees is False and bool(differences or not (prefix and pair.differences))
    mismatches = {name: any(output.startswith(prefix) for output in found) for name, found in peers.items()}
    return replace(
        result,
        mismatches={DEFAULT: differs, **mismatches},
        is_identical=_hashes(reference) == _hashes(other),
        rel_rms=max((x.rel_rms for x in outputs if x.rel_rms is not None), default=None),
        differences=differences,
        is_undecided=pair.agrees is None,
        node=faults[0].node if faults else "",
        checked_share=layers.checked / (layers.layers or 1),
        excess=layers.excess,
        ulps=layers.rel_rms / _ULPS[result.precision],
    )
