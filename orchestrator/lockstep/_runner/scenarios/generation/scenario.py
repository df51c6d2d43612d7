"""Times the generation of text. Every backend is fed the reference's tokens, so that all compute the same steps."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._config.scenarios import GENERATE
from lockstep._config.specs import CaseSpec, RunSettings, TimingSpec
from lockstep._models.sources import Source
from lockstep._onnx.work import Work
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.layer_check.checker import InnerGraphs
from lockstep._runner.scenarios.base import Measurements, PlainRun, Scenario
from lockstep._runner.scenarios.generation.divergence import first_divergent_token, tied_steps
from lockstep._runner.scenarios.generation.graphs import graphs_with_inputs
from lockstep._runner.scenarios.generation.workload import GenerationWorkload, fetch_language_model, generation_workload
from lockstep._runner.scenarios.timed import Timed
from lockstep._runner.scenarios.turns import Turns
from lockstep._runtime.pool import ServicePool
from lockstep._schema.measurements import Generation, Roofline
from lockstep._schema.report import Result
from lockstep._stats.ratios import Pairing, first_tokens
from lockstep._stats.roofline import roofline_share
from lockstep._workload.making import with_checkpoint
from lockstep_proto._tensors import Array, Tensors, array_sha256

# These fields of a case apply, besides those of the timing and the scenario's own.
_SHARED_OPTIONS = ("backends", "batch_size", "seed", "tokenizer", "tolerances", "strict", "quick")


def _with_own_tokens(inputs: Tensors) -> Tensors:
    return {**inputs, "tokens": np.full_like(inputs["tokens"], -1)}


def _logits(run: BackendRun) -> Array:
    return run.answers[0].outputs["logits"]


class _Generations(Timed):
    """Takes one generation for a turn. Its hundreds of milliseconds need none before them."""

    has_long_calls = True


class GenerationScenario(Scenario[GenerationWorkload]):
    name = GENERATE
    can_be_cut = False

    @classmethod
    def check(cls, spec: CaseSpec, settings: RunSettings) -> None:
        super().check(spec, settings)
        for name, one in spec.given_options().items():
            if name not in (*_SHARED_OPTIONS, *TimingSpec.options()) and not one.command:
                raise UsageError(f"generate has no {one.flags[0]}: its inputs are a prompt, and its outputs logits")
        if any(backend.model for backend in spec.backends):
            raise UsageError("generate has no option `model` for a backend: all of them run one checkpoint")
        if settings.export:
            raise UsageError("generate has no --export")

    @classmethod
    def fetch(cls, spec: CaseSpec, services: ServicePool) -> Source:
        return fetch_language_model(spec, services)

    @classmethod
    def load(cls, spec: CaseSpec, source: Source, services: ServicePool) -> GenerationWorkload:
        return with_checkpoint(generation_workload(spec, source, services), source, services, {"generate": "true"})

    @classmethod
    def settle_inputs(
        cls, workload: GenerationWorkload, runs: Sequence[BackendRun], prepare: Callable[[BackendRun], None]
    ) -> GenerationWorkload:
        """Has the first backend that can generate choose the tokens, and makes them part of the inputs."""
        for run in runs:
            prepare(run)
            if run.is_running:
                return replace(workload, input_sets=({**workload.input_sets[0], "tokens": _logits(run).argmax(-1)},))
        return workload

    def run(self) -> Measurements:
        spec = self._workload.spec
        Turns([*map(_Generations, self._runs)], self.rounds, spec, self._update).run()
        for run in self._running:
            run.collect()
        figures = {run.label: self._figures(run, _logits(self._running[0])) for run in self._running}
        return Measurements(self._workload, self.rounds, figures)

    def _figures(self, run: BackendRun, reference: Array) -> dict[str, Generation]:
        inputs = self._workload.input_sets[0]
        tokens = _logits(run).argmax(-1)
        parting = first_divergent_token(_logits(run), reference, inputs["tokens"])
        if parting and (own := run.infer(_with_own_tokens(inputs))):
            tokens = own["logits"].argmax(-1)
        rounds = self.rounds[run.label]
        steps = np.concatenate([one.samples_ms for one in rounds])
        found = Generation(
            first_token_ms=statistics.median(ms for one in rounds for ms in one.latencies_ms),
            tokens_per_s=1000 * len(tokens) / statistics.median(statistics.fmean(x.samples_ms) for x in rounds),
            token_ms=dict(zip(("p10", "p50", "p90", "p99"), np.percentile(steps, [10, 50, 90, 99]), strict=True)),
            tokens=tokens[0].tolist(),
            text=self._workload.decode(tokens[0].tolist()),
            parting=parting,
            prompt_sha256=array_sha256(inputs["input_ids"]),
            tied_steps=tied_steps(_logits(run)),
        )
        return {"generation": found}

    @classmethod
    def inner_graphs(cls, workload: GenerationWorkload, plain_run: PlainRun) -> InnerGraphs:
        return lambda: graphs_with_inputs(workload, plain_run)

    @classmethod
    def counted_shapes(cls, workload: GenerationWorkload) -> Mapping[str, Sequence[int]]:
        return workload.step_shapes

    @classmethod
    def completed(cls, result: Result, first: Result, work: Work | None, roofline: Roofline | None) -> Result:
        if not result.generation:
            return result
        found = result.generation.model_copy()
        if work and roofline:
            found.bandwidth_share = roofline_share(roofline, 0, work.bytes, found.token_ms["p50"])
        if first.rounds and result is not first:
            pairing = Pairing(first_tokens(result.rounds), first_tokens(first.rounds), result.engine == first.engine)
            found.first_token_vs_reference = pairing.median()
        return result.model_copy(update={"generation": found})
