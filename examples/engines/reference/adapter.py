"""Runs ONNX's reference evaluator as a Lockstep engine."""

from collections.abc import Mapping

from onnx.reference import ReferenceEvaluator

from lockstep_services.engine_api import Array, Build, Job, Runner, load_with_shapes, refusing


class Evaluator(Runner):
    def __init__(self, job: Job) -> None:
        self.build = Build(options={})
        with refusing("the evaluator refuses the model"):
            self._evaluator = ReferenceEvaluator(load_with_shapes(job))

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = dict(inputs)

    def run(self) -> None:
        self._results = self._evaluator.run(None, self._inputs)

    def outputs(self) -> dict[str, Array]:
        return dict(zip(self._evaluator.output_names, self._results, strict=True))


def prepare(job: Job) -> Runner:
    return Evaluator(job)
