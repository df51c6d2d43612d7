"""Serves requests of several sizes with an engine that compiles for one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lockstep_common.padding import Padding, fits, padded, shapes_of, unpadded
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Job, Operator, Runner, Unsupported


class BucketRunner(Runner):
    """Holds a build for each job. A request goes to the first that it fits."""

    def __init__(self, prepare: Callable[[Job], Runner], jobs: Sequence[Job], padding: Padding) -> None:
        self.buckets: list[tuple[Runner, Mapping[str, Array]]] = []
        for job in jobs:
            runner = prepare(job)
            if runner.build.remote_device or runner.build.loads_slowly:
                raise Unsupported("this set-up runs one input set at a time: fix the size with --dim or --shape")
            self.buckets.append((runner, job.inputs))
        builds = [runner.build for runner, _ in self.buckets]
        self.build = replace(
            builds[-1],
            cached=all(build.cached for build in builds),
            notes=[*dict.fromkeys(note for build in builds for note in build.notes)],
            fallbacks=[*dict.fromkeys(name for build in builds for name in build.fallbacks)],
            any_shape=False,
            free_sizes=True,
        )
        self._padding = padding

    def _route(self) -> tuple[Runner, Mapping[str, Sequence[int]]]:
        for runner, example in self.buckets:
            if fits(self._shapes, shapes_of(example), self._padding):
                return runner, shapes_of(example)
        raise ValueError(f"no bucket holds inputs of the shapes {self._shapes}")

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._inputs, self._shapes = inputs, shapes_of(inputs)
        self._runner, self._bucket = self._route()
        self._needs_padding = self._shapes != self._bucket
        if not self._needs_padding:
            self._runner.load(inputs)

    def run(self) -> None:
        if self._needs_padding:
            self._runner.load(padded(self._inputs, self._bucket, self._padding))
        self._runner.run()

    def outputs(self) -> dict[str, Array]:
        return unpadded(self._runner.outputs(), self._shapes, self._padding)

    def profile(self, runs: int) -> list[Operator]:
        self.run()
        return self._runner.profile(runs)

    def write(self, option: str, folder: Path) -> None:
        self.buckets[-1][0].write(option, folder)
