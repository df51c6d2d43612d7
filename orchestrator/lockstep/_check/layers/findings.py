"""Holds what the layer check has found on one backend, and says where two backends part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lockstep._check.layers.rule import LayerError
from lockstep._schema.outputs import LayerCheck, LayerFault, LayerLoss

# Two backends that both fail a layer differ there only if one is this many times as far off as the other.
_CLEAR_RATIO = 2


@dataclass(frozen=True)
class LayerFindings:
    record: LayerCheck
    # These are keyed by the tensors in which the judged layers end.
    errors: Mapping[str, LayerError] = field(default_factory=dict)
    # For a lower precision, these layers lose the most.
    losses: Sequence[LayerLoss] = ()
    # The scores behind every last softmax or the like were judged, and no layer has failed.
    has_scores: bool = False

    @property
    def share(self) -> float:
        """Returns the share of the layers that were checked, or 0 if any has failed: they then vouch for nothing."""
        return 0 if self.record.faults else self.record.checked / (self.record.layers or 1)

    @property
    def leaves_no_doubt(self) -> bool:
        return self.share == 1 and not any(error.is_large for error in self.errors.values())


def not_checked(reason: str) -> LayerFindings:
    return LayerFindings(LayerCheck(skipped=reason))


def own_faults(ours: LayerFindings, theirs: LayerFindings, is_like_plain: Callable[[], bool]) -> Sequence[LayerFault]:
    """Returns our failing layers that the other side computes better.

    Layers are judged against the plain engine, which can be wrong too. So where the other side's layer is unknown, the
    plain engine stands in for it only if `is_like_plain` says that their outputs agree.
    """

    def is_own(fault: LayerFault) -> bool:
        if not (other := theirs.errors.get(fault.tensor)):
            return is_like_plain()
        return not other.fails or ours.errors[fault.tensor].rel_rms > _CLEAR_RATIO * other.rel_rms

    return [*filter(is_own, ours.record.faults)]
