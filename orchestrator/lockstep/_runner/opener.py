"""Decides which form of the model a backend runs on which inputs, and opens sessions of it."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._config.specs import ShapeRequest
from lockstep._engines.backends import Backend
from lockstep._engines.tuning_store import stored_lines
from lockstep._models.builds import EXPORT, smaller_buckets
from lockstep._onnx.model import Model
from lockstep._onnx.normalising.cached import Rewrite
from lockstep._onnx.picking import with_extra_outputs
from lockstep._onnx.shapes import resolve_shapes
from lockstep._onnx.validity import why_invalid
from lockstep._runner.buckets.plan import Buckets, chosen_buckets, given_buckets
from lockstep._runner.rewriting import Fallback
from lockstep._runtime.client import Client
from lockstep._runtime.session import Bucket, Session
from lockstep._workload.making import folded
from lockstep._workload.mix import Mix
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload, shape_key
from lockstep_common.padding import Shapes, differs_only_in, shapes_of
from lockstep_proto._tensors import Tensors

_DimsOf = Callable[[Tensors], Mapping[str, int]]


class Opener:
    """Its methods raise BackendFailure."""

    def __init__(self, backend: Backend, client: Client | None, workload: Workload, trials: Trials | None) -> None:
        """`trials` is needed only for a mix."""
        self._backend, self._client, self._trials = backend, client, trials
        self.workload = workload
        self.model = workload.model_for(backend.label)
        # This is set if the backend refused the model as it was given.
        self.fallback: Fallback | None = None
        # This is set if it serves a mix with builds of fixed shapes.
        self.buckets: Buckets | None = None
        self._folded: dict[object, Model] = {}
        # This says when the last session was asked for.
        self.opened_at = 0.0
        self._threads = 0
        # The records are read once, so that every worker of this case builds the same.
        self._records = stored_lines(backend.records)

    @property
    def artifact(self) -> Artifact:
        return self.model.artifact_for(self._client.description.formats if self._client else ())

    @property
    def rewrite(self) -> Rewrite | None:
        return self.fallback.rewrite if self.fallback else None

    def _given_model(self, inputs: Tensors) -> Model:
        if other := self.workload.other_models.get(self._backend.label):
            return other
        if not (self.buckets and self.workload.unfolded):
            return self.workload.model_on(inputs)
        if (key := shape_key(inputs)) not in self._folded:
            self._folded[key] = folded(self.workload.model, shapes_of(inputs))
        return self._folded[key]

    def running_model(self, inputs: Tensors, rewrite: Rewrite | None = None) -> Model:
        """Returns the ONNX model that the backend runs on such inputs."""
        model, rewrite = self._given_model(inputs), rewrite or self.rewrite
        return replace(rewrite, original=model).made_for(inputs).model if rewrite else model

    def as_run(self, inputs: Tensors) -> Tensors:
        """Returns the inputs as the engine gets them in a timed call."""
        return self.buckets.as_run(inputs) if self.buckets else inputs

    def serves(self, session: Session, inputs: Tensors) -> bool:
        """Says whether the session that is timed takes these inputs too."""
        first, mix = self.workload.input_sets[0], self.workload.mix
        if self.buckets:
            return bool(self.buckets.holding(shapes_of(inputs))) and self._has_first_switches(inputs)
        if self.artifact.format == "onnx" and self._given_model(inputs) is not self._given_model(first):
            return False
        if self.rewrite:
            return self.rewrite.fixed(inputs) == self.rewrite.fixed(first)
        axes = mix.axes if mix else {}
        return session.prepared.any_shape or differs_only_in(axes, shapes_of(inputs), shapes_of(first))

    def _has_first_switches(self, inputs: Tensors) -> bool:
        """Says whether the inputs take the branches that a rewrite has built in."""
        first = self.workload.input_sets[0]
        return not self.rewrite or self.rewrite.fixed(inputs)["values"] == self.rewrite.fixed(first)["values"]

    def _artifact_for(self, inputs: Tensors, rewrite: Rewrite | None = None) -> Artifact:
        if self.artifact.format == "onnx":
            return self.running_model(inputs, rewrite).onnx
        if self.artifact.format != EXPORT:
            return self.artifact
        for bucket in (one for shapes, one in smaller_buckets(self.artifact) if shapes == shapes_of(inputs)):
            return bucket
        for one in self.model.inputs:
            # It has its sizes built in, and might give a wrong result for others where it should fail.
            sizes = zip_longest(one.dims, inputs[one.name].shape) if one.dims is not None else ()
            if any(dim not in ("", size) for dim, size in sizes):
                raise BackendFailure("error", f"the export takes {one.name!r} only in the shape {one.dims}")
        return self.artifact

    def open(
        self, inputs: Tensors | None = None, model: Artifact | None = None, *, tunes: bool = True, **fields: Any
    ) -> Session:
        """Opens a session for these inputs, which the caller closes. `fields` go to `Session`."""
        assert self._client
        inputs = self.workload.input_sets[0] if inputs is None else inputs
        fields = {"outputs": self.model.picked_outputs, "records": self._records, "threads": self._threads, **fields}
        fields["device"] = self.workload.spec.timing.device
        if "dims" not in fields:
            fields["dims"] = self.workload.shapes_of(inputs).dims
        model = model or self._artifact_for(inputs)
        backend = self._backend if tunes else self._backend.without_tuning()
        self.opened_at = time.monotonic()
        return Session(self._client, backend, model, inputs, **fields)

    @property
    def takes_requests(self) -> bool:
        return bool(self._client and "requests" in self._client.description.scenarios)

    def open_symbolic(
        self, requests: Sequence[Tensors], model: Artifact, dims_of: _DimsOf | None = None, **fields: Any
    ) -> Session | None:
        """Opens a session in which the sizes that differ stay symbolic, or returns None if the engine has none such."""
        assert self._client
        if self._client.description.fixed_shapes or not self.takes_requests:
            return None
        each = [dims_of(inputs) if dims_of else self.workload.shapes_of(inputs).dims for inputs in requests]
        dims = {name: size for name, size in each[0].items() if all(one.get(name) == size for one in each)}
        session = self.open(model=model, dims=dims, requests=requests, **fields)
        if session.prepared.free_sizes:
            return session
        session.close()
        return None

    def open_other(self, inputs: Tensors, *, tunes: bool = True) -> Session:
        """Opens a session for inputs that the timed one does not take."""
        try:
            return self.open(inputs, tunes=tunes)
        except BackendFailure as failure:
            if failure.status != "unsupported" or not (mix := self.workload.mix) or self.buckets:
                raise
            # An engine may follow a model's arithmetic on shapes only while they are symbolic.
            requests = [inputs, *_one_of_each_shape(mix)]
            if not (session := self.open_symbolic(requests, self._artifact_for(inputs), inputs=inputs, tunes=tunes)):
                raise
            return session

    def _open_for_mix(self, mix: Mix, **fields: Any) -> Session | None:
        # A sample may lack sizes that the rest of the data has, which the build must take too.
        more = [*map(mix.example, mix.unsampled_extremes())]
        return self.open_symbolic([*mix.requests, *more], self._artifact_for(self.workload.input_sets[0]), **fields)

    def open_timed(self, rewrite: Rewrite | None = None, **fields: Any) -> Session:
        """Opens a session of the form that is timed, which `open_first` has settled."""
        mix, first = self.workload.mix, self.workload.input_sets[0]
        if mix and self.buckets:
            examples = map(mix.example, self.buckets.shapes)
            built = [Bucket(self._artifact_for(x, rewrite), x, self.workload.shapes_of(x).dims) for x in examples]
            fields |= {"requests": mix.requests, "buckets": built, "padding": self.buckets.padding}
            return self.open(first, built[-1].model, **fields)
        if mix:
            if session := self._open_for_mix(mix, **fields):
                return session
            raise BackendFailure("unsupported", "it does not keep sizes symbolic")
        requests = self.workload.requests if self.takes_requests else ()
        return self.open(first, self._artifact_for(first, rewrite), requests=requests, **fields)

    def _own_shapes(self, mix: Mix) -> list[Shapes]:
        """Returns the shapes that the backend's own file is built for, or none if it leaves them open."""
        dims = {one.name: one.dims or () for one in self.model.inputs}
        if not any(
            isinstance(size, int) for name, axes in mix.axes.items() for a in axes for size in dims[name][a : a + 1]
        ):
            return []
        largest = {
            name: tuple(x if isinstance(x, int) else size for x, size in zip(dims[name] or shape, shape, strict=False))
            for name, shape in mix.counts[-1][0].items()
        }
        smaller = smaller_buckets(self.artifact) if self.artifact.format == EXPORT else ()
        return [*(shapes for shapes, _ in smaller), largest]

    def _open_or_plan(self, mix: Mix, progress: Callable[[str], None]) -> Session | None:
        """Returns a session that keeps the sizes symbolic, or else plans the buckets."""
        assert self._trials
        if not self.takes_requests:
            raise BackendFailure("unsupported", "its service cannot time several sizes: upgrade Lockstep there")
        if own := self._own_shapes(mix):
            self.buckets = given_buckets(self.workload, own, self._trials)
            return None
        refusal = ""
        try:
            if session := self._open_for_mix(mix, progress=progress):
                return session
        except BackendFailure as failure:
            if failure.status != "unsupported":
                raise
            refusal = f"{failure.message}; "
        progress("choosing buckets")
        try:
            self.buckets = chosen_buckets(self.workload, self.model, self._trials)
        except BackendFailure as failure:
            raise BackendFailure(failure.status, refusal + failure.message) from None
        return None

    def open_first(self, threads: int, progress: Callable[[str], None]) -> Session:
        """Gives the backend the user's own file, and a normalised one only if it refuses that."""
        self._threads, mix = threads, self.workload.mix
        if mix and (session := self._open_or_plan(mix, progress)):
            return session
        try:
            return self.open_timed(progress=progress)
        except BackendFailure as failure:
            is_allowed = self.workload.spec.model.rewrites and self._backend.options.get("stock") != "true"
            is_onnx = self.model.files and self.artifact.format == "onnx"
            if failure.status != "unsupported" or not (is_allowed and is_onnx) or why_invalid(self.model):
                raise
            self.fallback = Fallback(failure)
        progress("normalising the model, which it refuses")
        inputs = mix.example(self.buckets.shapes[-1]) if mix and self.buckets else self.workload.input_sets[0]
        opening = functools.partial(self.open_timed, progress=progress)
        session = self.fallback.open(self._given_model(inputs), inputs, opening)
        if mix and not all(map(self._has_first_switches, mix.requests)):
            session.close()
            raise BackendFailure("unsupported", "it runs only a rewrite with one branch, and the requests take several")
        return session

    def open_copy(self, copy: Artifact, model: Model, inputs: Tensors, outputs: Sequence[str]) -> Session:
        """Opens a session of a copy of `model` that has further inputs and outputs. It is never timed."""

        def dims_of(given: Tensors) -> Mapping[str, int]:
            return resolve_shapes(model, ShapeRequest({one.name: given[one.name].shape for one in model.inputs})).dims

        if (mix := self.workload.mix) and not self.buckets:
            # An engine may have other kernels for symbolic sizes, and those are the ones that are timed.
            each = _one_of_each_shape(mix)
            requests = [inputs, *({name: one.get(name, array) for name, array in inputs.items()} for one in each)]
            if session := self.open_symbolic(requests, copy, dims_of, inputs=inputs, tunes=False, outputs=outputs):
                return session
        return self.open(inputs, copy, tunes=False, outputs=outputs, dims=dims_of(inputs))

    def probe(self, tensors: Sequence[str], inputs: Tensors) -> Tensors:
        """Runs the model again with inner tensors as outputs, and returns those, or none if that fails."""
        if not self.model.files:
            return {}
        with contextlib.suppress(BackendFailure), scratch_folder() as folder:
            model = with_extra_outputs(self.running_model(inputs), tensors, folder)
            with self.open(inputs, model, tunes=False, outputs=tensors) as session:
                return session.infer()
        return {}


def _one_of_each_shape(mix: Mix) -> list[Tensors]:
    return [*{repr(shapes_of(one)): one for one in mix.requests}.values()]
