"""Runs subgraphs of a model on the two backends, and compares what comes out."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Update
from lockstep._check.answers import Answer, ExtraRuns
from lockstep._check.compare import Comparison
from lockstep._check.noise_source import no_runs
from lockstep._check.pairs import PairChecker
from lockstep._check.precisions import own_precision
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Extractor, Subgraph
from lockstep._onnx.model import load_model
from lockstep._onnx.precision import precision_of
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._runtime.client import Client
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep._schema.report import Case
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


def differing(comparisons: Mapping[str, Comparison]) -> list[str]:
    return [name for name, comparison in comparisons.items() if comparison.difference]


@dataclass(frozen=True)
class SubgraphModel:
    """Holds a subgraph as a file, with its inputs."""

    subgraph: Subgraph
    workload: Workload

    @property
    def inputs(self) -> Tensors:
        return self.workload.input_sets[0]


class SubgraphRunner:
    def __init__(
        self, extractor: Extractor, workload: Workload, whole: Case, services: ServicePool, update: Update
    ) -> None:
        self.extractor, self.workload = extractor, workload
        self.topology = extractor.topology
        self.backends = workload.spec.backends
        self.compiles = len(self.backends)
        self.precision = max(own_precision(result.options) for result in whole.results)
        used_threads = (result.threads for result in whole.results if result.threads)
        self._threads = next(used_threads, workload.spec.timing.threads)
        self.services = services
        self._update = update
        # A looser tolerance for the outputs says that smaller errors on the way to them are of no interest.
        given = workload.spec.check.tolerances
        self.tolerances = {None: min(given.values()), **given} if given.keys() >= {*workload.model.outputs} else given

    @contextlib.contextmanager
    def model_of(self, subgraph: Subgraph, values: Tensors) -> Iterator[SubgraphModel]:
        with scratch_folder() as folder:
            path = folder / "model.onnx"
            inputs = self.extractor.save(subgraph, values, path)
            tolerances = {name and subgraph.output_name(name): value for name, value in self.tolerances.items()}
            unordered = tuple(map(subgraph.output_name, self.workload.spec.check.unordered))
            spec = self.workload.spec.updated(tolerances=tolerances, unordered=unordered)
            yield SubgraphModel(subgraph, replace(self.workload.only(inputs), spec=spec, model=load_model(path)))

    def run(self, backend: Backend, model: SubgraphModel) -> Tensors:
        """Returns the outputs, or raises BackendFailure."""
        self.compiles += 1
        self._update(f"compile {self.compiles}, {len(model.subgraph.nodes)} nodes on {backend.label}", None)
        client = self._client(backend)
        tensors = {model.subgraph.output_name(name): name for name in model.subgraph.outputs}
        onnx_file, timing = model.workload.model.onnx, self.workload.spec.timing
        fields: dict[str, Any] = {"dims": self.workload.shapes.dims, "threads": self._threads, "device": timing.device}
        try:
            # The whole model has been tuned, and its records apply to the subgraphs.
            untuned = backend.without_tuning()
            with Session(client, untuned, onnx_file, model.inputs, skip_cache=True, **fields) as session:
                return {tensors[name]: array for name, array in client.fetch(session.run()).items()}
        finally:
            client.release(blobs=True)

    def _client(self, backend: Backend) -> Client:
        for other, client in zip(self.backends, self.services.connect(self.backends), strict=True):
            if (other.label, other.text) == (backend.label, backend.text):
                if isinstance(client, BackendFailure):
                    raise client
                return client
        return self.services.helper(backend)

    def attempt(self, backend: Backend, model: SubgraphModel) -> Tensors | None:
        """Runs the model as `run` does, but returns None where the engine fails on it."""
        try:
            return self.run(backend, model)
        except BackendFailure as failure:
            if failure.status == "unavailable":
                raise
            return None

    def compare(
        self, model: SubgraphModel, outputs: Tensors, expected: Tensors, values: Tensors, *, with_noise: bool = True
    ) -> dict[str, Comparison]:
        """Compares, by the cross-check's rule, those of the subgraph's outputs that both sides have."""
        subgraph = model.subgraph
        names = [name for name in subgraph.outputs if name in outputs and name in expected]
        answers = {
            label: [Answer(0, {subgraph.output_name(name): arrays[name] for name in names})]
            for label, arrays in (("found", outputs), ("expected", expected))
        }
        with NoiseMeter(self._running, self.services, is_cached=False) as meter:
            extra = ExtraRuns(lambda name, *_: values.get(name), meter.runs if with_noise else no_runs)
            checker = PairChecker(model.workload, extra, {"found": self.precision})
            verdicts = checker.check(answers, "found", "expected")
        found = {name: verdicts[subgraph.output_name(name)].comparison for name in names}
        return {name: self._allowing_a_step(name, expected, comparison) for name, comparison in found.items()}

    def beyond_rounding(self, model: SubgraphModel, outputs: Tensors, expected: Tensors, values: Tensors) -> list[str]:
        """Names the outputs whose difference rounding does not explain, whatever tolerance the user has given."""
        by_default = replace(model.workload, spec=model.workload.spec.updated(tolerances={}))
        return differing(self.compare(replace(model, workload=by_default), outputs, expected, values))

    def _running(self) -> Iterator[tuple[Backend, Client | None]]:
        for backend, client in zip(self.backends, self.services.connect(self.backends), strict=True):
            yield backend, client if isinstance(client, Client) else None

    def _allowing_a_step(self, name: str, expected: Tensors, found: Comparison) -> Comparison:
        """Allows one step inside a quantized model, where a value half way between two steps may take either."""
        is_8_bit = expected[name].dtype.name in ("int8", "uint8")
        is_code = is_8_bit and precision_of(self.extractor.graph, name) == "quantized"
        is_inner = name not in self.topology.outputs
        return replace(found, difference=None) if is_code and is_inner and found.max_abs == 1 else found
