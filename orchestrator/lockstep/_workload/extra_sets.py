"""Adds the input sets that are checked and never timed: those of other sizes, of large values, and of --thorough."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Note, Undecided
from lockstep._config.specs import CaseSpec
from lockstep._data.generate import InputGenerator
from lockstep._onnx.model import Model
from lockstep._onnx.precision import computes_in_half
from lockstep._onnx.second_sizes import other_sizes, symbolic_dimensions
from lockstep._onnx.shapes import Shapes, is_batch, resolve_shapes
from lockstep._onnx.validity import oversized_window, why_not_for
from lockstep._workload.workload import Workload, shape_key
from lockstep_proto._tensors import Array, Tensors

# This is `Trials.refusal`.
Trial = Callable[[Model, Tensors, Tensors], str | None]


def fixed_size(spec: CaseSpec, sizes: dict[str, int], reason: str, *backends: str) -> Diagnostic:
    """Says that the model accepts only these sizes. `backends` are named if that holds for their file alone."""
    kind = Undecided.NO_SECOND_SIZE if spec.inputs.thorough else Caution.FIXED_SIZE
    return kind.of(*backends, sizes=sizes, reason=reason)


def _open_names(workload: Workload) -> set[str]:
    """Names the symbolic dimensions whose size neither a flag nor the user's arrays have set."""
    spec, batches = workload.spec, workload.batches
    if not spec.inputs.sources:
        return {*workload.shapes.assumed}
    if not batches or any(one.dims is None for one in workload.model.inputs):
        return set()
    assumed = resolve_shapes(workload.model, spec.inputs.shape).assumed
    dimensions = symbolic_dimensions(workload.model, workload.shapes)
    return {one.name for one in dimensions if one.name in assumed and (one.is_batch or batches.encoder.chooses_sizes)}


def _resized_array(arrays: Sequence[Array], batch_axis: int | None, shape: Sequence[int]) -> Array:
    """Fills a batch with the rows of all the arrays, and cuts or repeats the other axes."""
    array = arrays[0]
    if batch_axis is not None:
        # The rows must differ, or a fault that mixes them up would not show.
        array = np.concatenate(arrays if len(arrays) > 1 else [array, np.roll(array, -1, -1)], batch_axis)
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _candidate_sets(workload: Workload, shapes: Shapes) -> Iterator[Tensors]:
    """Yields inputs of these shapes. The user's own values come first, since their tolerance was chosen for those."""
    alike = [one for one in workload.input_sets if shape_key(one) == shape_key(workload.input_sets[0])]
    if workload.spec.inputs.sources and all(array.size for array in alike[0].values()):
        inputs = {}
        for spec in workload.model.inputs:
            axis = next((axis for axis in range(len(spec.dims or ())) if is_batch(spec, axis)), None)
            inputs[spec.name] = _resized_array([one[spec.name] for one in alike], axis, shapes.by_input[spec.name])
        yield inputs
    yield InputGenerator(workload.model, workload.spec).resized_set(shapes)


def _with_other_sizes(workload: Workload, trial: Trial) -> Workload:
    spec, model = workload.spec, workload.model
    open_names = _open_names(workload)
    names = {one.name for one in symbolic_dimensions(model, workload.shapes)} if spec.inputs.thorough else open_names
    # A mix has its own sizes checked, and they may reach the model's limit.
    if workload.mix and not (names := names - workload.mix.dimensions.keys()):
        return workload
    if workload.expected or not names:
        reason = "--expected belongs to the given inputs" if names else "the model has no symbolic dimension"
        return workload.with_notes(Note.NO_OTHER_SIZES.of(reason=reason)) if spec.inputs.thorough else workload
    accepted: dict[object, Tensors] = {}

    def refusal(shapes: Shapes) -> str:
        window = oversized_window(model, shapes.by_input)
        if window and not oversized_window(model, workload.shapes.by_input):
            return window
        for inputs in _candidate_sets(workload, shapes):
            if (reason := trial(model, inputs, workload.input_sets[0])) is None:
                # Shape inference that rejects the first sizes too says nothing of others.
                is_inferable = why_not_for(model, workload.shapes.by_input) is None
                reason = why_not_for(model, shapes.by_input) if is_inferable else None
            if not reason:
                accepted[str(shapes.by_input)] = inputs
                break
        return reason or ""

    others, fixed = other_sizes(model, workload.shapes, names, refusal, with_third=spec.inputs.thorough)
    resized = {}
    for other in others:
        title = ", ".join(f"{name}={size}" for name, size in other.sizes.items())
        resized[len(workload.input_sets)] = other.sizes
        workload = workload.with_set(accepted[str(other.shapes.by_input)], f"with {title}")
    if others:
        workload = workload.with_notes(Note.OTHER_SIZES.of(sizes=[dict(other.sizes) for other in others]))
    # A size that the user has set is meant to be the only one.
    if fixed := [one for one in fixed if one.name in open_names]:
        workload = workload.with_notes(fixed_size(spec, {one.name: one.size for one in fixed}, fixed[0].reason))
    return replace(workload, resized_sets=resized)


def with_extra_sets(workload: Workload, trial: Trial) -> Workload:
    spec = workload.spec
    if not spec.inputs.has_extra_sets or spec.inputs.is_only_timed:
        return workload
    workload = _with_other_sizes(workload, trial)
    if spec.inputs.sources or not workload.model.inputs:
        return workload
    generator = InputGenerator(workload.model, spec)
    has_half = any(computes_in_half(one.graph) for one in (workload.model, *workload.other_models.values()))
    has_half |= any(backend.options.get("precision") == "f16" for backend in spec.backends)
    if large := generator.large_set(workload.shapes, has_half=has_half):
        workload = replace(workload.with_set(large, "of large values"), large_set=len(workload.input_sets))
    for inputs in generator.further_sets(workload.shapes) if spec.inputs.thorough else ():
        workload = workload.with_set(inputs, "")
    return workload
