"""Decides between padding into a few buckets, a build for each size, and giving up."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lockstep._base.errors import BackendFailure
from lockstep._base.text import listed, shape_text
from lockstep._onnx.model import Model
from lockstep._runner.buckets.padding import safe_padding
from lockstep._runner.buckets.sizes import bucket_shapes
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_common.padding import Padding, Shapes, fits, padded, shapes_of
from lockstep_proto._tensors import Tensors

_MOST_BUCKETS, _MOST_SIZES = 4, 16
# Each build holds the weights anew, and together they may take this much.
_WEIGHTS_BYTES = 4 << 30


@dataclass(frozen=True)
class Buckets:
    # The smallest comes first.
    shapes: Sequence[Shapes]
    # This is empty if each size has a build of its own.
    padding: Padding = field(default_factory=dict)

    def holding(self, shapes: Shapes) -> Shapes | None:
        return next((bucket for bucket in self.shapes if fits(shapes, bucket, self.padding)), None)

    def as_run(self, inputs: Tensors) -> Tensors:
        """Returns the inputs as the engine gets them."""
        bucket = self.holding(shapes_of(inputs))
        return padded(inputs, bucket, self.padding) if bucket else inputs


def _padded(workload: Workload, model: Model, shapes: Sequence[Shapes], trials: Trials) -> Buckets | None:
    mix = workload.mix
    assert mix
    others = (
        x for index, x in enumerate(workload.input_sets) if index not in (workload.large_set, *workload.request_sets)
    )
    padding = safe_padding(model, [*mix.requests, *others], shapes, mix.axes, mix.fills, trials)
    return Buckets(shapes, padding) if padding else None


def given_buckets(workload: Workload, shapes: Sequence[Shapes], trials: Trials) -> Buckets:
    """Fits the mix to a file that has been built for these shapes."""
    assert workload.mix
    found = _padded(workload, workload.model, shapes, trials) or Buckets(shapes)
    for request, _ in (one for one in workload.mix.counts[::-1] if not found.holding(one[0])):
        name = next(iter(workload.mix.axes))
        built = listed([shape_text(one[name]) for one in shapes])
        is_longer = workload.mix.size_of(request) > workload.mix.size_of(shapes[-1])
        why = "" if is_longer else ", and padding changes the result"
        message = f"its file takes {name!r} as {built}, but a request has {shape_text(request[name])}{why}"
        raise BackendFailure("unsupported", f"{message}: set the size with --dim or --shape")
    return found


def chosen_buckets(workload: Workload, model: Model, trials: Trials) -> Buckets:
    """Raises BackendFailure if padding changes the result, and the sizes are too many to compile each."""
    mix = workload.mix
    assert mix
    room = max(_WEIGHTS_BYTES // (model.size_bytes or 1), 1)
    if len({tuple(map(len, shapes.values())) for shapes, _ in mix.counts}) == 1:
        # Rounding up may pass the model's own limit.
        choices = [bucket_shapes(mix.counts, mix.axes, min(_MOST_BUCKETS, room), rounds_up=x) for x in (True, False)]
        for shapes in {str(one): one for one in choices}.values():
            if found := _padded(workload, model, shapes, trials):
                return found
    if len(mix.counts) > (most := min(_MOST_SIZES, room)):
        cause = "it compiles for one shape, and padding would change this model's results"
        count = f"{len(mix.counts)} sizes are more than the {most} that are compiled one by one"
        raise BackendFailure("unsupported", f"{cause}; {count}: set the size with --dim or --shape")
    return Buckets([shapes for shapes, _ in mix.counts])
