"""Gives a workload its mix, from data of several sizes or from a range of sizes."""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from lockstep._base.diagnostics import Note
from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._config.values import SizeRange
from lockstep._data.generate import InputGenerator
from lockstep._onnx.second_sizes import resized_shapes
from lockstep._workload.mix import Mix, mix_of, repeated_to
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_common.padding import Shapes, shapes_of
from lockstep_proto._tensors import Tensors

# A range is timed at this many sizes, evenly spaced.
_GENERATED_SIZES = 16
Load = Callable[[CaseSpec], Workload]


def _with_mix(workload: Workload, mix: Mix) -> Workload:
    return replace(workload, mix=mix) if len(mix.counts) > 1 else workload


def _spaced(ranges: Mapping[str, SizeRange], step: int) -> list[dict[str, int]]:
    """Returns sizes from the low ends to the high ends. Several dimensions rise together."""
    points = (
        {name: one.low + step * round(share * (one.high - one.low) / step) for name, one in ranges.items()}
        for share in np.linspace(0, 1, _GENERATED_SIZES)
    )
    return [*{str(point): point for point in points}.values()]


def _of_ranges(spec: CaseSpec, load: Load, trials: Trials) -> Workload:
    """Generates a request of each size. A model with strides gets the finest steps between sizes that it accepts."""
    ranges = spec.inputs.shape.ranges
    coarsest = math.gcd(*(end for one in ranges.values() for end in (one.low, one.high)))
    for step in (step for step in range(1, coarsest + 1) if coarsest % step == 0):
        points = _spaced(ranges, step)
        workload = load(spec.updated(dims={**spec.inputs.shape.dims, **points[len(points) // 2]}))
        model, generator = workload.model, InputGenerator(workload.model, workload.spec)
        requests = [generator.request(resized_shapes(model, workload.shapes, x), n) for n, x in enumerate(points)]
        for end in (0, -1):
            if error := trials.error(model, requests[end]):
                raise UsageError(f"--dim: the model does not accept {_title(points[end])}: {error}")
        if not any(trials.error(model, inputs) for inputs in (workload.input_sets[0], *requests[1:3])):
            break
    usual = len(workload.input_sets) - (workload.wide_set is not None)
    titles = [f"input set {usual + number}, with {_title(point)}" for number, point in enumerate(points, 1)]
    whole = replace(workload, input_sets=(*workload.input_sets[:usual], *requests), titles=(*[""] * usual, *titles))
    if workload.wide_set is not None:
        whole = replace(whole.with_set(workload.input_sets[-1], "of wider range"), wide_set=len(whole.input_sets))
    return _with_mix(whole, mix_of(model, requests, spec.inputs.seed))


def _title(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _accepted_lengths(mix: Mix, names: list[str], error_on: Callable[[Tensors], str]) -> SizeRange | None:
    """Finds the shortest and the longest length that the model accepts, of those from the data's least to its most."""
    example = mix.nearest(float(np.median(mix.sizes)))
    shortest, middle, longest = (x[names[0]][-1] for x in (mix.counts[0][0], shapes_of(example), mix.counts[-1][0]))

    def is_refused(length: int) -> bool:
        shapes: Shapes = {name: (*example[name].shape[:-1], length) for name in names}
        return bool(error_on(repeated_to(example, shapes)))

    if (start := next((one for one in (middle, shortest, longest) if not is_refused(one)), None)) is None:
        return None
    if is_refused(longest):
        longest = start + bisect.bisect_left(range(start + 1, longest), True, key=is_refused)
    if is_refused(shortest):
        shortest = start - bisect.bisect_left(range(start - 1, shortest, -1), True, key=is_refused)
    return SizeRange(shortest, longest)


def _streamed(workload: Workload) -> Mix:
    assert workload.batches
    mix = mix_of(workload.model, (batch.inputs for batch in workload.batches), workload.spec.inputs.seed)
    return replace(mix, fills=workload.batches.encoder.fills)


def _of_data(spec: CaseSpec, load: Load, trials: Trials) -> Workload:
    ranges = spec.inputs.shape.ranges
    dims = {name: size for name, size in spec.inputs.shape.dims.items() if name not in ranges}
    own = spec.updated(dims=dims, keeps_sizes=True, length_limits=next(iter(ranges.values()), None))
    workload = load(own)
    encoder = workload.batches.encoder if workload.batches else None
    lengths = {(one.dims or [""])[-1] for one in workload.model.inputs if encoder and one.name in encoder.names}
    if ranges and not (encoder and encoder.keeps_sizes and encoder.has_lengths and ranges.keys() <= lengths):
        raise UsageError("--dim NAME=A..B is for generated inputs, or for the length of texts or waveforms")
    if not encoder:
        return _with_mix(workload, mix_of(workload.model, workload.input_sets, spec.inputs.seed))
    if not encoder.keeps_sizes:
        return workload
    mix = _streamed(workload)
    if len(mix.counts) == 1 and any(backend.model for backend in spec.backends) and not ranges:
        return load(spec)  # That file may have been built for the usual size.
    places = (0, len(mix.counts) // 2, -1) if encoder.chooses_sizes else ()
    errors = (trials.error(workload.model, mix.example(mix.counts[place][0])) for place in places)
    if not (error := next(filter(None, errors), "")):
        return _with_mix(workload, mix)
    names = [*encoder.names]
    limits = encoder.has_lengths and _accepted_lengths(mix, names, lambda x: trials.error(workload.model, x))
    if not limits or limits == SizeRange(mix.counts[0][0][names[0]][-1], mix.counts[-1][0][names[0]][-1]):
        return load(spec.updated(dims=dims)).with_notes(Note.ONE_SIZE.of(message=error))
    workload = load(own.updated(length_limits=limits)).with_notes(Note.LENGTH_LIMITS.of(sizes=str(limits)))
    return _with_mix(workload, _streamed(workload))


def with_varying_sizes(spec: CaseSpec, load: Load, trials: Trials) -> Workload:
    """Loads a workload, in which each request keeps its own size as far as the model accepts that."""
    if not spec.inputs.has_extra_sets:
        return load(spec)
    if spec.inputs.sources:
        return _of_data(spec, load, trials)
    return _of_ranges(spec, load, trials) if spec.inputs.shape.ranges else load(spec)
