"""Defines what Lockstep can say about a result. `_schema.outcome` judges these values, and `_render` words them.

Reports store a kind by its name in lower case, so a name must keep its meaning.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

Severity = Literal["finding", "undecided", "warning", "note"]


@dataclass(frozen=True)
class Diagnostic:
    kind: str
    severity: Severity
    # These are its subjects: the labels of some backends, and an output.
    backends: list[str] = field(default_factory=list)
    output: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    # This is for people to read, and is set when a report takes it in.
    text: str = ""


class Kind(StrEnum):
    def of(self, *backends: str, output: str | None = None, **facts: Any) -> Diagnostic:
        return Diagnostic(self.value, _SEVERITIES[type(self)], [*backends], output, facts)


class Finding(Kind):
    """A check was made, and failed."""

    MISMATCH = auto()
    UNSTEADY = auto()
    REWRITE_ON_ONE_BUILD = auto()
    FALLBACK_ON_ONE_BUILD = auto()
    NOT_EXPORTED = auto()
    NOT_WRITTEN = auto()
    LEAK = auto()
    # These are the gates.
    SLOWDOWN = auto()
    SLOWER_THAN_BASELINE = auto()
    COST_RISE = auto()
    CALL_OVER_LIMIT = auto()
    QUEUE_OVER_LIMIT = auto()
    LOW_SPEED_UP = auto()
    NO_SCORE = auto()
    LOW_ACCURACY = auto()
    ACCURACY_DROP = auto()
    # These say that compressing, or a lower precision, has cost too much.
    DEFAULT_DROP = auto()
    DEFAULT_AGREEMENT = auto()
    DEFAULT_ERROR = auto()
    LARGE_ERROR = auto()
    NOT_FINITE = auto()
    # These come from `compare`.
    OUTPUT_CHANGED = auto()
    NO_LONGER_AGREES = auto()
    BACKEND_VANISHED = auto()
    CASE_VANISHED = auto()
    NOW_REFUSES = auto()
    NOW_FALLS_BACK = auto()
    STATUS_WORSE = auto()
    RUNS_BUT_DIFFERS = auto()
    SLOWER = auto()
    NOW_LEAKS = auto()
    LIMIT_NO_LONGER_MET = auto()
    # These are what `bisect`, `locate`, `conformance` and `fuzz` look for.
    FIRST_CHANGED = auto()
    OUTPUTS_CHANGED_TOO = auto()
    LOCATED = auto()
    FAILED_TESTS = auto()
    NEW_FAULTS = auto()


class Undecided(Kind):
    """A check that was asked for could not be made, or gave no answer."""

    UNFINISHED = auto()
    CASE_ERROR = auto()
    SKIPPED = auto()
    NO_RESULT = auto()
    INVALID_MODEL = auto()
    NO_EVIDENCE = auto()
    HIDDEN_SCORES = auto()
    TOO_NOISY = auto()
    FAR_FROM_EXPECTED = auto()
    FEW_LABELS = auto()
    HIDDEN_DIFFERENCE = auto()
    SET_REFUSED = auto()
    SET_IN_DOUBT = auto()
    NO_SECOND_SIZE = auto()
    OPEN_SLOWDOWN = auto()
    SLOWER_UNDER_LOAD = auto()
    OPEN_COST_RISE = auto()
    COST_UNKNOWN = auto()
    OTHER_BASELINE = auto()
    UNGATED = auto()
    OPEN_SPEED_UP = auto()
    LOSS_UNKNOWN = auto()
    # These come from `fuzz`.
    NEVER_COMPARED = auto()
    OPERATORS_NOT_COMPARED = auto()
    UNREPEATED = auto()
    # These come from `compare`.
    OUTPUT_UNKNOWN = auto()
    SCORES_UNKNOWN = auto()
    ONLY_TIMED = auto()
    NO_BASELINE = auto()
    FAILS_IN_BOTH = auto()
    NOTHING_RAN = auto()
    OPEN_SPEED_GATE = auto()
    # These come from `bisect`.
    NO_PAIR_RAN = auto()
    NEITHER_END_RUNS = auto()
    UNSTEADY_BASELINE = auto()
    ENDS_UNCLEAR = auto()
    RELEASES_SKIPPED = auto()
    RELEASE_UNCLEAR = auto()
    MAY_BE_EARLIER = auto()


class Caution(Kind):
    """Every check passed, and yet something limits what that shows. These are the warnings, which --strict fails."""

    RANDOM_OUTPUT = auto()
    UNTELLING_OUTPUT = auto()
    NAN_FROM_INPUTS = auto()
    LARGE_NOISE = auto()
    NOISE_UNKNOWN = auto()
    HIDDEN_BY_TOLERANCE = auto()
    SCORES_NOT_COMPARED = auto()
    OTHERS_DIFFER = auto()
    SHARED_LAYER = auto()
    FIXED_SIZE = auto()
    SET_EXCUSED = auto()
    CHECKER_REJECTS = auto()
    OTHER_PREPROCESSING = auto()
    UNKNOWN_PROCESSOR = auto()
    NO_PROFILE = auto()
    NO_EXPORT_INPUTS = auto()
    # These concern the timing.
    SHARED_CPUS = auto()
    CPU_QUOTA = auto()
    OTHER_LOAD = auto()
    STOLEN_LOAD = auto()
    DRIFT = auto()
    SLOW_CALLS = auto()
    OTHER_HARDWARE = auto()
    OTHER_THREADS = auto()
    WIDE_BRACKET = auto()
    SPEED_NOT_COMPARED = auto()
    MINOR_CHANGE = auto()
    LATER_CHANGE = auto()
    ODD_UNIT = auto()
    REPORT_LEFT_OUT = auto()


class Note(Kind):
    """Says what was done. It never changes the exit code."""

    NOTHING_TO_COMPARE = auto()
    EXCUSED = auto()
    ONLY_EXPORTED = auto()
    PROBABLY_WRONG = auto()
    OUTVOTED = auto()
    OWN_FAULT = auto()
    THROUGH_IMPORTER = auto()
    EXPORT_DIFFERS = auto()
    LAYERS_CHECKED = auto()
    LAYERS_NOT_CHECKED = auto()
    QUICK = auto()
    MATCHED_BY_ORDER = auto()
    # These concern one output.
    ROUNDING = auto()
    OTHER_LENGTH = auto()
    OTHER_ORDER = auto()
    TIES = auto()
    TIES_BEFORE = auto()
    # These concern the model.
    FROM_SERVICE = auto()
    RUNS_NATIVELY = auto()
    RUNS_EXPORT = auto()
    ALL_RUN_EXPORT = auto()
    INNER_TENSORS = auto()
    OTHER_OUTPUTS = auto()
    RANDOM_WEIGHTS = auto()
    PROMPT_ALONE = auto()
    UNCOUNTED = auto()
    # These concern the inputs.
    ENCODING = auto()
    ASSUMED_SIZES = auto()
    REFUSED_SIZES = auto()
    FILLED_INPUT = auto()
    FITTED_INPUTS = auto()
    GENERATED_INPUTS = auto()
    CONVERTED_INPUT = auto()
    ROUNDED_INPUT = auto()
    IMAGES = auto()
    OWN_PROCESSOR = auto()
    RECORDINGS = auto()
    SAMPLES = auto()
    FOLDER_LABELS = auto()
    NUMBERED_CLASSES = auto()
    OTHER_SIZES = auto()
    NO_OTHER_SIZES = auto()
    OTHER_SHAPES = auto()
    ONE_SIZE = auto()
    LENGTH_LIMITS = auto()
    SET_NOT_ACCEPTED = auto()
    DIFFERING_BATCHES = auto()
    # These concern one backend, or its timing.
    REWRITTEN = auto()
    REWRITE_FAILED = auto()
    REWRITE_UNCHECKED = auto()
    EXPORT_FAILED = auto()
    WROTE = auto()
    SAVES_ARITHMETIC = auto()
    UNCLEAR_SPEED = auto()
    OLD_LEAK = auto()
    OTHER_PACKAGES = auto()
    WITHOUT_BASELINE = auto()
    NO_MEMORY = auto()
    BATCH_REFUSED = auto()
    ONE_INPUT_SET = auto()
    ONE_BATCH_SIZE = auto()
    RAN_ON = auto()
    NOT_GENERATED = auto()
    RELEASE_SKIPPED = auto()
    NO_RELEASES = auto()
    LOG_LATENCY = auto()
    # These come from `compare`.
    MENDED = auto()
    ONLY_IN_NEW = auto()
    CASE_ONLY_IN_NEW = auto()
    ONLY_IN_OLD = auto()
    NO_LONGER_REFUSES = auto()
    STATUS = auto()
    FEWER_SETS = auto()
    # These come from `compress`.
    GOLDEN_OUTPUTS = auto()
    CALIBRATION = auto()
    TEST_DATA = auto()
    NO_TEST_DATA = auto()
    SHARED_SAMPLES = auto()
    TAKEN_TO_CALIBRATE = auto()
    TAKEN_TO_VALIDATE = auto()
    DISTILLING_DROPPED = auto()
    FLOAT_CANNOT_HELP = auto()
    FLOAT_NOT_NEEDED = auto()
    RETURNED_TO_FLOAT = auto()
    # These come from `locate` and `layers`.
    HOLDS_USER_DATA = auto()
    FAILS_TOO = auto()
    OTHERS_TENSORS = auto()
    SEARCH_CUT_SHORT = auto()
    PLOT_INCOMPLETE = auto()
    SCRIPT_CANNOT_RUN = auto()
    STOCK_SHOWS_IT = auto()
    STOCK_HIDES_IT = auto()
    NO_THIRD_OPINION = auto()
    LOCATED_IN_REWRITE = auto()
    DIFFERS_FROM_EXPECTED = auto()
    CUT_BY_NAMES = auto()
    NO_SUBMODULE = auto()
    BOTH_FILES = auto()
    LAYERS_AT_ONE_SIZE = auto()


_SEVERITIES: dict[type[Kind], Severity] = {Finding: "finding", Undecided: "undecided", Caution: "warning", Note: "note"}


def of_kind(diagnostics: Iterable[Diagnostic], *kinds: Kind) -> list[Diagnostic]:
    return [one for one in diagnostics if one.kind in kinds]
