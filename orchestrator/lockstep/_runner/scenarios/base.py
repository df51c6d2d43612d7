"""Defines what a scenario does, from fetching its model to its figures. The defaults are those of a plain call."""

import abc
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from lockstep._base.diagnostics import Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.progress import Update
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.fetching import fetch_model
from lockstep._models.sources import Source
from lockstep._onnx.model import Model
from lockstep._onnx.work import Work
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.layer_check.checker import InnerGraphs
from lockstep._runtime.pool import ServicePool
from lockstep._schema.measurements import Roofline, Round
from lockstep._schema.report import Result
from lockstep._workload.making import with_checkpoint, workload_for
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_Workload = TypeVar("_Workload", bound=Workload)
PlainRun = Callable[[Model, Tensors], Tensors | None]


@dataclass(frozen=True)
class Measurements:
    """Holds what a scenario has found. The mappings are keyed by label."""

    # This has the input sets and the notes that the scenario has added.
    workload: Workload
    rounds: Mapping[str, list[Round]] = field(default_factory=dict)
    # These are further fields of each backend's `Result`.
    figures: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Each of these names the backend that it is about.
    notes: Sequence[Diagnostic] = ()


class Scenario(abc.ABC, Generic[_Workload]):
    """Its class methods act before or after the timing. An instance times one workload."""

    # A report calls the scenario so.
    name: ClassVar[str]
    # It reads the user's data itself, so no pass over all of that follows.
    reads_data = False
    # Each sample is the time of a call, and not a rate.
    times_calls = True
    # `locate` and `layers` can follow up on its cases.
    can_be_cut = True

    def __init__(self, workload: _Workload, runs: Sequence[BackendRun], update: Update) -> None:
        self._workload, self._runs, self._update = workload, runs, update
        self._shuffler = random.Random(workload.spec.inputs.seed)
        # These grow as it runs, so that an interrupted run can report them.
        self.rounds = {run.label: list[Round]() for run in runs}

    @classmethod
    def check(cls, spec: CaseSpec, settings: RunSettings) -> None:
        """Refuses the options that it would ignore."""
        for one in spec.given_options().values():
            if one.command not in (None, "suite", cls.name):
                raise UsageError(f'{spec.name}: {one.key} needs scenario = "{one.command}"')

    @classmethod
    def fetch(cls, spec: CaseSpec, services: ServicePool) -> Source:
        return fetch_model(spec, services, services.progress)

    @classmethod
    def load(cls, spec: CaseSpec, source: Source, services: ServicePool) -> Workload:
        return with_checkpoint(workload_for(spec, source, services), source, services)

    @classmethod
    def settle_inputs(
        cls, workload: _Workload, runs: Sequence[BackendRun], prepare: Callable[[BackendRun], None]
    ) -> _Workload:
        """May prepare some backends ahead of the others, if the inputs depend on what one of them gives."""
        return workload

    @abc.abstractmethod
    def run(self) -> Measurements:
        """Times the backends, which are prepared and have run once."""

    @classmethod
    def inner_graphs(cls, workload: _Workload, plain_run: PlainRun) -> InnerGraphs | None:
        """Returns the graphs whose layers are checked, if a worker does not simply call the model."""
        return None

    @classmethod
    def counted_shapes(cls, workload: _Workload) -> Mapping[str, Sequence[int]] | None:
        """Returns the shapes at which a timed call's work is counted, or None if no one shape was timed."""
        return None if workload.mix else workload.shapes.by_input

    @classmethod
    def completed(cls, result: Result, first: Result, work: Work | None, roofline: Roofline | None) -> Result:
        """Adds the figures that need the first backend's result, or the roofline of this backend's CPU."""
        return result

    @property
    def _running(self) -> list[BackendRun]:
        return [run for run in self._runs if run.is_running]

    def _shuffled(self) -> list[BackendRun]:
        return self._shuffler.sample(self._running, len(self._running))
