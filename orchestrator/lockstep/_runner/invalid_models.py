"""Finds the failures that an invalid model may explain. A model that every backend runs is never checked."""

from collections.abc import Iterator, Sequence

from lockstep._base.diagnostics import Caution, Diagnostic, Undecided
from lockstep._onnx.validity import why_invalid
from lockstep._runner.backend_run import BackendRun


def _failed_on_onnx(run: BackendRun) -> bool:
    is_refused = run.failure and run.failure.status in ("unsupported", "error", "crashed")
    return bool(is_refused and run.client and run.model.files and run.opener.artifact.format == "onnx")


def invalid_models(runs: Sequence[BackendRun]) -> Iterator[Diagnostic]:
    for sha256 in dict.fromkeys(run.model.sha256 for run in runs):
        same = [run for run in runs if run.model.sha256 == sha256]
        if (failed := [*filter(_failed_on_onnx, same)]) and (reason := why_invalid(failed[0].model)):
            what = "the model's ONNX export" if failed[0].model.native else "the model"
            what += f" of {failed[0].label}" if failed[0].backend.model else ""
            kind = Caution.CHECKER_REJECTS if any(run.answers for run in same) else Undecided.INVALID_MODEL
            yield kind.of(*(run.label for run in failed), what=what, reason=reason)
