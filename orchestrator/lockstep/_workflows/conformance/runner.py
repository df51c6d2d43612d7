"""Runs the node tests on one backend.

Tests share a worker. None is blamed for what an earlier one left behind: a wrong result or a crash counts only in a new
worker, and after a refusal the worker has to pass a canary.
"""

from lockstep._base.errors import BackendFailure
from lockstep._runtime.shared_worker import SharedWorker
from lockstep._schema.conformance import Outcome
from lockstep._workflows.conformance.node_tests import NodeTest, canary, wrong_form, wrong_values


def take(test: NodeTest, worker: SharedWorker) -> Outcome:
    """Raises BackendFailure if the backend is not there at all."""
    is_fresh = not worker.models
    outcome = _attempt(test, worker)
    if outcome.verdict in ("right", "random"):
        return outcome
    if outcome.verdict == "refused" and _attempt(canary(worker.models), worker).verdict == "right":
        return outcome
    worker.restart()
    return outcome if is_fresh else take(test, worker)


def _attempt(test: NodeTest, worker: SharedWorker) -> Outcome:
    outputs = worker.run(test.model, test.inputs)
    if isinstance(outputs, BackendFailure):
        has_died = outputs.status in ("crashed", "timeout")
        return Outcome(verdict="crashed" if has_died else "refused", message=outputs.message)
    if fault := wrong_form(test, outputs):
        return Outcome(verdict="wrong", message=fault)
    if test.is_random:
        return Outcome(verdict="random")
    if fault := wrong_values(test, outputs):
        return Outcome(verdict="wrong", message=fault)
    return Outcome(verdict="right")
