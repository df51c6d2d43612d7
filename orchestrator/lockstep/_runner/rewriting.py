"""Offers a backend ever plainer forms of a model that it has refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure
from lockstep._onnx.graph import nested
from lockstep._onnx.model import Model
from lockstep._onnx.normalising.cached import OWN_REWRITES, Rewrite, has_rewrite
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Tensors


@dataclass
class Fallback:
    """Records how a backend refused the user's file, and what came of offering it other forms."""

    refusal: BackendFailure
    # This is set once the backend has accepted a form.
    rewrite: Rewrite | None = None
    changes: list[str] = field(default_factory=list)
    _problems: list[Diagnostic] = field(default_factory=list)

    @property
    def notes(self) -> list[Diagnostic]:
        if not self.rewrite:
            return self._problems
        return [Note.REWRITTEN.of(refusal=self.refusal.message, changes=self.changes)]

    def open(self, model: Model, inputs: Tensors, open_session: Callable[[Rewrite], Session]) -> Session:
        """Returns a session of the first form that is accepted, or raises the refusal of the last.

        Each form changes as little as may help, since an engine's own kernel is quicker than a rewrite.
        """
        rewrite, last, tried = Rewrite(model), self.refusal, [list[str]()]
        while True:
            try:
                form = rewrite.made_for(inputs)
                if form.changes not in tried:
                    tried.append(form.changes)
                    session = open_session(rewrite)
                    self.rewrite, self.changes = rewrite, form.changes
                    return session
            except BackendFailure as failure:
                if failure.status == "unavailable":
                    raise
                # Whether the engine can run the model is still open, so this is no refusal.
                if failure.status in ("timeout", "crashed"):
                    raise failure.during(
                        f"it refuses the model ({last.message}), and Lockstep's rewrite failed"
                    ) from None
                if failure.status != "unsupported":
                    self._problems.append(Note.REWRITE_FAILED.of(status=failure.status, message=failure.message))
                    raise last from failure
                last = failure
            present = {node.op_type for node in nested(form.model.graph.proto.node)} - rewrite.op_types
            named = set(filter(has_rewrite, present.intersection(re.findall(r"\w+", last.message))))
            if not (more := named or present & OWN_REWRITES):
                raise last
            rewrite = Rewrite(model, rewrite.op_types | more)
