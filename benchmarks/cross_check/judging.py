"""Runs one case, and has every judge compare each backend's outputs with the reference's."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from peers import Peer
from results import DEFAULT, Result

from lockstep._base.progress import Progress
from lockstep._check.cross_check import CrossCheck
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import parse_backends
from lockstep._models.fetching import fetch_model
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.case_run import CaseRun
from lockstep._runner.checking import cross_checked
from lockstep._runtime.pool import ServicePool
from lockstep._workload.making import workload_for
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import set_sha256
from models import Subject

REFERENCE = "onnxruntime"
SETTINGS = RunSettings("local")
QUIET = Progress(quiet=True)


def _hashes(backend: BackendRun) -> set[tuple[int, str]]:
    return {(answer.input_set, set_sha256(answer.outputs)) for answer in backend.answers}


@dataclass(frozen=True)
class Judges:
    pool: ServicePool
    peers: Mapping[str, Peer]

    def workload(self, subject: Subject, backends: Sequence[str]) -> Workload:
        spec = subject.spec().updated(backends=parse_backends([REFERENCE, *backends]), warmup=0, iterations=1)
        return workload_for(spec, fetch_model(spec, self.pool, QUIET), self.pool)

    def judge(
        self,
        part: str,
        subject: Subject,
        backends: Sequence[str],
        finished: Callable[[Workload], Sequence[BackendRun]] = lambda _: (),
    ) -> list[Result]:
        """Runs the reference and `backends`. `finished` gives more backends, which already have their outputs."""
        workload, results = self.workload(subject, backends), list[Result]()
        run = CaseRun(workload.spec)

        def after_timing(_: object) -> None:
            runs = [*run.backends, *finished(workload)]
            results.extend(self._results(part, subject, runs, cross_checked(workload, runs, self.pool)))

        run.run(workload, workload.spec.backends, self.pool, QUIET, SETTINGS, after_timing=after_timing)
        return results

    def _results(
        self, part: str, subject: Subject, backends: Sequence[BackendRun], check: CrossCheck
    ) -> Iterator[Result]:
        reference, *others = backends
        opener = reference.opener
        probe = functools.cache(
            lambda tensor, input_set: opener.probe([tensor], opener.workload.input_sets[input_set]).get(tensor)
        )
        for other in others:
            label, text = other.label, other.backend.text
            command = subject.command([REFERENCE, text if label == text else f"{label}={text}"])
            result = Result(part, subject.name, subject.precision, label, command=command)
            if failure := reference.failure or other.failure:
                whose = "the reference: " if reference.failure else ""
                yield replace(result, failure=f"{whose}{failure.status}: {failure.message}")
                continue
            mismatches = {DEFAULT: check.agrees[label] is False}
            mismatches |= {name: not peer.agrees(reference, other, probe) for name, peer in self.peers.items()}
            pair = next(pair for pair in check.pairs if tuple(pair.labels) == (reference.label, label))
            yield replace(
                result,
                mismatches=mismatches,
                is_identical=_hashes(reference) == _hashes(other),
                rel_rms=pair.rel_rms,
                differences=[*pair.differences],
                is_undecided=pair.agrees is None,
            )
