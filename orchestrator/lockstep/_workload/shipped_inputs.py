"""Chooses the inputs that go into an export, which its owner may pass on to anyone."""

from lockstep._base.errors import UsageError
from lockstep._data.generate import InputGenerator
from lockstep._workload.extra_sets import Trial
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


def generated_like_the_first(workload: Workload, trial: Trial) -> Tensors:
    """Returns generated inputs of the shapes that are timed. Raises UsageError if the model takes none."""
    model = workload.model
    inputs = InputGenerator(model, workload.spec).timed_set(workload.shapes, model.inputs)
    if refusal := trial(model, inputs, workload.input_sets[0]):
        raise UsageError(f"the model refuses generated inputs ({refusal})")
    return inputs
