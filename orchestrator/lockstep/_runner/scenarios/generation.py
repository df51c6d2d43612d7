"""Times the generation of text. Every backend is fed the reference's tokens, so that all compute the same steps."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from lockstep._check.parting import parting_of
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.base import Scenario, Wrapped
from lockstep._runner.scenarios.latency import Latency
from lockstep._schema.report import Generation, Round
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array, Tensors


def _with_own_tokens(inputs: Tensors) -> Tensors:
    return {**inputs, "tokens": np.full_like(inputs["tokens"], -1)}


def _logits(run: BackendRun) -> Array:
    return run.answers[0].outputs["logits"]


class _Generations(Wrapped):
    """Takes one generation for a turn. Its hundreds of milliseconds need none before them."""

    def __init__(self, run: BackendRun, *, has_fixed_count: bool) -> None:
        super().__init__(run)
        self._has_fixed_count = has_fixed_count

    def time(self, samples: int, calls_per_sample: int, discard: int, inputs: Tensors | None = None) -> Round | None:
        return self._run.time(samples if self._has_fixed_count else 1, 1, 0)


class GenerationScenario(Scenario[BackendRun]):
    @staticmethod
    def settle_inputs(runs: Sequence[BackendRun], workload: Workload, prepare: Callable[[BackendRun], None]) -> None:
        """Has the first backend that can generate choose the tokens, and makes them part of the inputs."""
        for run in runs:
            prepare(run)
            if run.is_running:
                workload.input_sets[0] = {**workload.input_sets[0], "tokens": _logits(run).argmax(-1)}
                workload.forget_hashes()
                run.start_over()
                return

    def run(self) -> None:
        timed = [_Generations(run, has_fixed_count=bool(self._spec.iterations)) for run in self._backends]
        Latency(timed, self._workload, self._update).run()
        for run in self._running:
            run.collect()
        for run in self._running:
            self._describe(run, _logits(self._running[0]))

    def _describe(self, run: BackendRun, reference: Array) -> None:
        inputs, decode = self._workload.input_sets[0], self._workload.decode
        tokens, parting = _logits(run).argmax(-1), parting_of(_logits(run), reference, inputs["tokens"])
        if parting and (own := run.infer(_with_own_tokens(inputs))):
            tokens = own["logits"].argmax(-1)
        if not run.is_running:
            return
        steps = np.concatenate([one.samples_ms for one in run.rounds])
        run.generation = Generation(
            first_token_ms=statistics.median(ms for one in run.rounds for ms in one.latencies_ms),
            tokens_per_s=1000 * len(tokens) / statistics.median(statistics.fmean(x.samples_ms) for x in run.rounds),
            token_ms=dict(zip(("p10", "p50", "p90", "p99"), np.percentile(steps, [10, 50, 90, 99]), strict=True)),
            tokens=tokens[0].tolist(),
            text=decode(tokens[0].tolist()),
            parting=parting,
        )
