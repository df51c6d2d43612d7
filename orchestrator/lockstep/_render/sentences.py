"""Turns diagnostics into sentences."""

import string
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Note, Undecided
from lockstep._base.text import listed
from lockstep._schema.diagnosed import Diagnosed

_PAIR = "{backends:?, }output {output!r}"
_SLOWDOWN = "{backends} takes {ratio:.3f} times as long as {reference}{figure}"
_COST = "the {cost} of {backends} is {ratio:.3f} times that of {reference}"
_GROWS = "the memory of {backends} grows steadily, by {mb:.3g} MB with each call"
_NO_SET_UP = "{backends} meets --max-latency {limit_ms:g} in no set-up"
_SCORE = "{backends}: its {metric} of {score}"
_OWN_LIMIT = "to accept that, set a limit of your own"
_STATUS = "it was {old}, and is {new}{message:: ?}"
_INVALID = "{what} is invalid"
_PROBABLY_WRONG = "{backends} {backends:is|are} probably wrong{importers:, or else ?}"
_ONE_BUILD = "and {others} {others:does|do} not, so the builds do not run the same program"

# A field is `backends`, `output` or a fact. `_Formatter` explains the forms with `|` and `?`.
TEMPLATES: dict[str, str] = {
    Finding.MISMATCH: "{backends} {backends:differs|differ} from {others}{backends:| (they agree with each other)}",
    Finding.UNSTEADY: (
        "{backends} gives different results for the same inputs{state:, since the module keeps state between calls (?)}"
        ": output {output!r}: {difference}"
    ),
    Finding.REWRITE_ON_ONE_BUILD: f"{{backends}} refuses the model and needs Lockstep's rewrite, {_ONE_BUILD}",
    Finding.FALLBACK_ON_ONE_BUILD: f"{{backends}} has to run without {{names}}, {_ONE_BUILD}",
    Finding.NOT_EXPORTED: "{backends} could not be exported",
    Finding.NOT_WRITTEN: "{backends} could not write {path}",
    Finding.SLOWDOWN: f"{_SLOWDOWN}, beyond --max-slowdown {{percent:g}}",
    Finding.LEAK: _GROWS,
    Finding.SLOWER_THAN_BASELINE: "{backends} takes {ratio:.3f} times as long as {reference}, its baseline",
    Finding.COST_RISE: f"{_COST}, beyond {{flag}} {{percent:g}}",
    Finding.NOW_LEAKS: "its memory now grows steadily, by {mb:.3g} MB with each call",
    Finding.CALL_OVER_LIMIT: f"{_NO_SET_UP}: a call takes {{call_ms:.3g}} ms in its quickest one",
    Finding.QUEUE_OVER_LIMIT: f"{_NO_SET_UP}: {{late}} of {{requests}} requests were late even at the lowest rate",
    Finding.LOW_SPEED_UP: "the speed-up is {ratio:.3f}, below --min-speedup {least:g}",
    Finding.NO_SCORE: "{backends}: its {metric} is no number",
    Finding.LOW_ACCURACY: f"{_SCORE} is below --min-accuracy {{least}}",
    Finding.ACCURACY_DROP: f"{_SCORE} is below {{reference}}'s {{best}} by more than --max-drop",
    Finding.DEFAULT_DROP: (
        f"{_SCORE} is below the baseline's {{best}} by more than the default limit of {{limit}}: {_OWN_LIMIT} with "
        "--max-drop"
    ),
    Finding.DEFAULT_AGREEMENT: (
        "{backends}: it predicts the baseline's class for {share:.0%} of the samples, below the default limit of "
        f"{{limit:.0%}}: {_OWN_LIMIT} with {{flag}}"
    ),
    Finding.DEFAULT_ERROR: (
        f"{{backends}}: its rel_rms of {{rel_rms:.2g}} is above the default limit of {{limit:g}}: {_OWN_LIMIT} with "
        "{flag}"
    ),
    Finding.LARGE_ERROR: "{backends}: its rel_rms of {rel_rms:.2g} is above --max-error {limit:g}",
    Finding.NOT_FINITE: "its output {output!r} has NaN or infinity where the baseline's has not",
    Finding.OUTPUT_CHANGED: "output {output!r}: {difference}",
    Finding.NO_LONGER_AGREES: "it no longer agrees with {reference}",
    Finding.BACKEND_VANISHED: "it has vanished{new_labels:|; backends are matched by label, as in -b mine=tvm@0.26.0}",
    Finding.CASE_VANISHED: "the case has vanished{summary:: ?}",
    Finding.NOW_REFUSES: "it now refuses the model, and runs only a rewrite of it: {refusal}",
    Finding.NOW_FALLS_BACK: "it now has to run without {names}",
    Finding.STATUS_WORSE: _STATUS,
    Finding.RUNS_BUT_DIFFERS: f"{_STATUS}, but differs from {{reference}}",
    Finding.SLOWER: "it takes {ratio:.2f} times as long{figure}",
    Finding.LIMIT_NO_LONGER_MET: "it no longer meets the limit on latency",
    Finding.FIRST_CHANGED: "{engine} {version} is the first {unit} {what}: {reason}",
    Finding.OUTPUTS_CHANGED_TOO: "the outputs of {old} and {new} differ: search --on outputs",
    Finding.LOCATED: "{summary}",
    Finding.FAILED_TESTS: "{backends} fails {count} tests",
    Finding.NEW_FAULTS: "{backends} has {count} of the new findings",
    Undecided.NEVER_COMPARED: "{backends} ran no graph that another backend ran too",
    Undecided.OPERATORS_NOT_COMPARED: "no graph with {names:or} ran on two backends",
    Undecided.UNREPEATED: "{backends} failed on {graphs:graph|graphs} {graphs}, but not again in a new process",
    Note.NOT_GENERATED: "the model's {names} cannot be generated",
    Note.RELEASE_SKIPPED: "{backends} could not be tried: {message}",
    Note.NO_RELEASES: "{backends} is no release, so its findings were not bisected",
    Undecided.UNFINISHED: "the run ended before this case had",
    Undecided.CASE_ERROR: "{message}",
    Undecided.SKIPPED: "{message}",
    Undecided.NO_RESULT: "no result from {backends}",
    Undecided.INVALID_MODEL: f"{_INVALID} (ONNX's checker: {{reason}})",
    Undecided.NO_EVIDENCE: "nothing shows that {backends} {backends:agrees|agree}, since every output is {reasons:or}",
    Undecided.HIDDEN_SCORES: (
        f"{_PAIR}: its {{operator}} is saturated, and the scores behind it could not be read: give other --inputs, "
        "or a --tolerance to go by the output alone"
    ),
    Undecided.TOO_NOISY: (
        "a bug could hide in the rounding of output {output!r} ({noise:.2g}), and the layers of {backends} do not "
        "rule it out, since {reason}: give a --tolerance or a --max-drop, or --quick to go by the outputs alone"
    ),
    Undecided.FAR_FROM_EXPECTED: (
        f"{_PAIR}: its rel_rms is {{rel_rms:.2g}}, and rounding moves it too far to tell that from a fault: give a "
        "--tolerance"
    ),
    Undecided.FEW_LABELS: (
        "{backends} differ in precision, and in some of only {count} labels, which are too few to judge: give more "
        "--inputs"
    ),
    Undecided.HIDDEN_DIFFERENCE: (
        f"{_PAIR}: it is within the tolerance, but {{difference}}; whether rounding explains that is unknown, so "
        "give a --tolerance"
    ),
    Undecided.SET_REFUSED: "{title}, was not checked on {backends}, which refuses it: {message}",
    Undecided.SET_IN_DOUBT: "{title}, fails on {backends}, and whether the model accepts it is unknown: {message}",
    Undecided.NO_SECOND_SIZE: (
        "--thorough could not check a second size{backends: on ?}, since the model accepts only {sizes}: set that "
        "with --dim or --shape if it is meant to be fixed ({reason})"
    ),
    Undecided.OPEN_SLOWDOWN: (
        f"{_SLOWDOWN}, which may be beyond --max-slowdown {{percent:g}}: to decide it, raise --max-time or "
        "--iterations, or use a quieter machine"
    ),
    Undecided.SLOWER_UNDER_LOAD: (
        "{backends} takes {ratio:.3f} times as long as {reference}, its baseline, but other load may be the cause: "
        "measure again on a quiet machine"
    ),
    Undecided.OPEN_COST_RISE: (
        f"{_COST}, which may be beyond {{flag}} {{percent:g}}: to decide it, run both side by side with a higher "
        "--max-time"
    ),
    Undecided.COST_UNKNOWN: (
        "{flag} is undecided, since the {cost} of {backends} and of {reference} were not both measured alike"
    ),
    Undecided.OTHER_BASELINE: "{backends} is no baseline, since its {what} has changed since the report: {remedy}",
    Undecided.UNGATED: "{backends} {backends:has|have} no baseline in the report, so the gates are undecided",
    Undecided.OPEN_SPEED_UP: (
        "the speed-up is {ratio:.3f}, which may be below --min-speedup {least:g}: to decide it, raise --max-time or "
        "--iterations"
    ),
    Undecided.LOSS_UNKNOWN: "the loss is unknown, since no output has floats: give labelled --test-data",
    Undecided.OUTPUT_UNKNOWN: (
        "the reports do not show whether {output!r} changed, since {reason}: run old and new side by side"
    ),
    Undecided.SCORES_UNKNOWN: (
        "output {output!r} is saturated, and a report lacks the scores behind it: record the baseline again, or run "
        "old and new side by side"
    ),
    Undecided.ONLY_TIMED: (
        "a run of one backend without --out lacks the input sets that show most changes of the outputs: run it again "
        "with --out"
    ),
    Undecided.NO_BASELINE: f"{_STATUS}, so there is nothing to compare it with",
    Undecided.FAILS_IN_BOTH: _STATUS,
    Undecided.NOTHING_RAN: "it ran in neither report",
    Undecided.OPEN_SPEED_GATE: "--max-slowdown {percent:g} is undecided, since {cause}: {remedy}",
    Undecided.NO_PAIR_RAN: "no two of the {unit}s gave a result to compare",
    Undecided.NEITHER_END_RUNS: "neither end runs the model: {reason}",
    Undecided.UNSTEADY_BASELINE: "{version} was {old} at first and then {new}, so it is no baseline",
    Undecided.ENDS_UNCLEAR: "comparing the {on} of {old} and {new} is unclear: {reason}{remedy:; to decide it, ?}",
    Undecided.RELEASES_SKIPPED: "{count} of {total} {unit}s did not run",
    Undecided.RELEASE_UNCLEAR: "{version} was unclear, and was counted as {counted}{remedy:: ?}",
    Undecided.MAY_BE_EARLIER: "the change may have come earlier, in {versions}, which gave no result",
    Caution.RANDOM_OUTPUT: "output {output!r} is random, so its values were not checked",
    Caution.UNTELLING_OUTPUT: "output {output!r} is {reason}, so agreeing on it proves little: try other --inputs",
    Caution.NAN_FROM_INPUTS: (
        "output {output!r} holds NaN, which the generated inputs may have caused: pass --inputs or --rng"
    ),
    Caution.LARGE_NOISE: (
        "rounding alone moves output {output!r} by {noise:.2g}, so a bug could hide in that, and agreeing on it "
        "proves little: give {is_generated:|real --inputs, or }--labels or --metric"
    ),
    Caution.NOISE_UNKNOWN: "rounding was not measured, so the tolerance alone decides: {reason}",
    Caution.HIDDEN_BY_TOLERANCE: f"{_PAIR}: it is within the tolerance that you gave, but {{difference}}",
    Caution.SCORES_NOT_COMPARED: f"{_PAIR}: its {{operator}} is saturated, and the scores behind it were not compared",
    Caution.OTHERS_DIFFER: "{backends} agree with the reference, but not with each other",
    Caution.SHARED_LAYER: (
        "at node {node!r}, {backends} {backends:is|are} off by {rel_rms:.2g} from {engine} with no optimisation, but "
        "no other backend does better there"
    ),
    Caution.FIXED_SIZE: "the model{backends: of ?} declares a symbolic size, but accepts only {sizes} ({reason})",
    Caution.SET_EXCUSED: "{title}, was not checked on {backends}, which refuses it: {message}",
    Caution.CHECKER_REJECTS: f"{_INVALID}, which may be why it failed on {{backends}} (ONNX's checker: {{reason}})",
    Caution.OTHER_PREPROCESSING: "Lockstep cannot run the config's {steps}, so its images differ from OpenMMLab's",
    Caution.UNKNOWN_PROCESSOR: (
        "the processor of {name} does not run, so images are only resized, cropped and normalised as its config "
        "says ({message})"
    ),
    Caution.NO_PROFILE: "it has no profile: {message}",
    Caution.NO_EXPORT_INPUTS: "the export has no inputs.npz, since {reason}: --export-inputs saves your own",
    Caution.SHARED_CPUS: "{threads} threads share {cpus} CPUs, which hurts engines unequally: lower --threads",
    Caution.CPU_QUOTA: (
        "a CPU quota of {quota:g} can throttle the engines' threads: raise the quota, or use a cpuset in its place"
    ),
    Caution.OTHER_LOAD: (
        "other load took {cpus:.1f} CPUs during the timing: stop it, or move the run to free CPUs with taskset"
    ),
    Caution.STOLEN_LOAD: "the hypervisor gave {cpus:.1f} CPUs to other load during the timing: use dedicated cores",
    Caution.DRIFT: (
        "{backends}'s time varies by {share:.0%} between rounds, most likely from other load on the host or a changing "
        "clock speed: use a quiet machine with the performance governor"
    ),
    Caution.SLOW_CALLS: (
        "{backends}'s {figure} is {own_ms:.3g} ms and the first's {first_ms:.3g} ms, which the medians hide"
    ),
    Caution.OTHER_HARDWARE: "{backends} ran on another {what} than the first, so the ratio compares {what}s too",
    Caution.OTHER_THREADS: "the threads differ: {backends} has {threads}, and the first backend {first}",
    Caution.WIDE_BRACKET: "the search could not narrow its rate to {share:.0%}: use a quieter machine",
    Caution.SPEED_NOT_COMPARED: "its speed is unclear, since {cause}: {remedy}",
    Caution.MINOR_CHANGE: "{version} is {speed}, which does not explain {last}, so it was counted as unchanged",
    Caution.LATER_CHANGE: (
        "{last} is {speed}, so a later {unit} may have changed the {on} again: search --from {version}"
    ),
    Caution.ODD_UNIT: "{key} lies far from the first run's {first_run_ms:g} ms: check its unit",
    Caution.REPORT_LEFT_OUT: "left out: {message}",
    Note.NOTHING_TO_COMPARE: "there is nothing to compare with",
    Note.EXCUSED: "no result from {backends}",
    Note.ONLY_EXPORTED: "no result from {backends}",
    Note.PROBABLY_WRONG: f"{_PROBABLY_WRONG}: {{evidence}} is nearer to {{others}}",
    Note.OWN_FAULT: "{backends} is wrong by Lockstep's own fault: {engine} itself agrees with {witness}",
    Note.THROUGH_IMPORTER: "the fault may lie in {importers}, and not in an engine",
    Note.EXPORT_DIFFERS: (
        "the ONNX export differs from the module that it was made from, so the exporter is at fault, and not "
        "{backends}, which {backends:runs|run} that export"
    ),
    Note.LAYERS_CHECKED: (
        "{backends}: {checked} of {layers} layers{of_export:| of the ONNX export} were checked on their own inputs"
    ),
    Note.LAYERS_NOT_CHECKED: "{backends}: layers were left unchecked, since {reason}",
    Note.QUICK: "with --quick, only the final outputs were checked, and no layer",
    Note.MATCHED_BY_ORDER: "the model of {backends} has other names, so they are matched by order: {pairs}",
    Note.OUTVOTED: f"{_PROBABLY_WRONG}: {{engines}} engines agree on another result",
    Note.ROUNDING: "rounding explains its difference (rel_rms {rel_rms:.2g}; the noise is {noise:.2g})",
    Note.OTHER_LENGTH: "{difference}, but rounding changes its length too, so its values were not compared",
    Note.OTHER_ORDER: "its rows come in another order",
    Note.TIES: "indices differ only where values tie",
    Note.TIES_BEFORE: "it picks other indices where values tie, and is right for those that it picks",
    Note.FROM_SERVICE: "{message}",
    Note.RUNS_NATIVELY: "{engine} runs the model itself, and other engines run its ONNX export",
    Note.RUNS_EXPORT: "{engine} runs the ONNX export, since only its pinned release has transformers",
    Note.ALL_RUN_EXPORT: "every backend runs the ONNX export here, so a fault of the exporter itself does not show",
    Note.INNER_TENSORS: "inner tensors are those of the ONNX export, so every backend runs that",
    Note.OTHER_OUTPUTS: "an engine that runs the model's own format still computes its other outputs",
    Note.RANDOM_WEIGHTS: "the weights are random: --weights gives a checkpoint",
    Note.PROMPT_ALONE: "this times the prompt alone: `lockstep generate` times the tokens after it",
    Note.UNCOUNTED: "its operations are counted without those of {operators}",
    Note.ENCODING: "{path} has invalid bytes, which are spelt out; if it is in another encoding, pass --encoding",
    Note.ASSUMED_SIZES: "assumed {sizes}; --dim and --shape change that",
    Note.REFUSED_SIZES: "the model refuses {first}, so Lockstep found {found} by trial",
    Note.FILLED_INPUT: "{name!r} is {value}, since the model refuses random values",
    Note.FITTED_INPUTS: "{names!r}: generated inside the domain of the Log, Sqrt, division or the like that follows",
    Note.GENERATED_INPUTS: "{names!r}: generated, since the data gives no values for that",
    Note.CONVERTED_INPUT: "converted {name!r} from {old} to {new}",
    Note.ROUNDED_INPUT: "rounded {name!r} from {old} to {new}",
    Note.IMAGES: (
        "images are {steps} ({has_config:--resize, --crop, --mean and --std change that|by the model's config})"
    ),
    Note.OWN_PROCESSOR: "images go through the model's own {name}, which gives {size}{steps:, and are then ?}",
    Note.RECORDINGS: "recordings are {steps}",
    Note.SAMPLES: "{summary}",
    Note.FOLDER_LABELS: "the labels are the subfolders' names",
    Note.NUMBERED_CLASSES: "classes are numbered in the order of their names, from {first!r}; --classes changes that",
    Note.OTHER_SIZES: "the outputs are also checked with {sizes}",
    Note.NO_OTHER_SIZES: "--thorough checks no other size, since {reason}",
    Note.OTHER_SHAPES: (
        "{count} of {total} input sets differ in shape from the first, which is the one timed"
        "{compiles:; compiled again for each: ?}{backends:; one build for all: ?}"
    ),
    Note.ONE_SIZE: "all inputs were brought to one size, since the model refuses their own: {message}",
    Note.LENGTH_LIMITS: "the model refuses some lengths, so the inputs were padded or cut to lie within {sizes}",
    Note.OLD_LEAK: _GROWS,
    Note.OTHER_PACKAGES: "{backends} could not be given the report's very packages: {changes}",
    Note.WITHOUT_BASELINE: "{backends} {backends:has|have} no baseline in the report",
    Note.LAYERS_AT_ONE_SIZE: "the model is timed on the mix, and its layers at about the mean size: {sizes}",
    Note.SET_NOT_ACCEPTED: "{title}, was not checked, since the model does not accept such values: {message}",
    Note.DIFFERING_BATCHES: "{backends} differs on {count} of {total} batches by more than the tolerance",
    Note.REWRITTEN: "it refused the model ({refusal}), so Lockstep {changes}",
    Note.REWRITE_FAILED: "a rewrite of the model did not help ({status}: {message})",
    Note.REWRITE_UNCHECKED: "the rewrite could not be checked, since {engine} does not run {what}",
    Note.EXPORT_FAILED: "it has no {what}: {message}",
    Note.WROTE: "{option} wrote {path}",
    Note.SAVES_ARITHMETIC: (
        "{backends} {backends:beats|beat} the roofline by doing less than the plain float32 work that it counts, as "
        "Winograd's method and narrower numbers do"
    ),
    Note.UNCLEAR_SPEED: "the speed of {backends} is unclear: raise --max-time or --iterations",
    Note.NO_MEMORY: "{set_up} was not tried, since it may not fit into the memory",
    Note.BATCH_REFUSED: "a batch of {size} was not tried: {message}",
    Note.ONE_INPUT_SET: "there is only one input set, so calls that mix up their inputs cannot be noticed",
    Note.ONE_BATCH_SIZE: "only a batch of {size} was tried, since {reason}",
    Note.RAN_ON: "it ran on {machine}",
    Note.LOG_LATENCY: "the latency is the log's {key}, {unit}",
    Note.MENDED: "its outputs changed, and now agree with {reference}",
    Note.ONLY_IN_NEW: "it is in the new report only",
    Note.CASE_ONLY_IN_NEW: "the case is in the new report only",
    Note.ONLY_IN_OLD: "it is in the old report only, and did not run there",
    Note.NO_LONGER_REFUSES: "it no longer refuses the model as it is given",
    Note.STATUS: _STATUS,
    Note.FEWER_SETS: (
        "its outputs were compared on input {numbers:set|sets} {numbers} only, and it was timed on other values, since "
        "{cause}: record the baseline again to compare all sets"
    ),
    Note.GOLDEN_OUTPUTS: "compressed is checked against its own outputs on ONNX Runtime, with no optimisation",
    Note.CALIBRATION: "the tools calibrate and search on {count} samples of {flag}",
    Note.TEST_DATA: "the stages are measured on {flag}: {summary}",
    Note.NO_TEST_DATA: (
        "there is no test data, so the stages are measured on "
        "{has_samples:generated inputs, which says little|those samples, which flatters them}"
    ),
    Note.SHARED_SAMPLES: "{flag}: {count} samples are in the test data too, and were left out",
    Note.TAKEN_TO_CALIBRATE: "{count} samples of the test data were taken to calibrate, and are left out of the test",
    Note.TAKEN_TO_VALIDATE: "{count:,} samples of the test data choose the float layers, and are left out of the test",
    Note.DISTILLING_DROPPED: (
        "distilling after {tool} did not lower the error on the training data, so its result was dropped: try more "
        "data, or another lr"
    ),
    Note.FLOAT_CANNOT_HELP: "no layer was returned to float: even one quantized layer alone is beyond --max-drop",
    Note.FLOAT_NOT_NEEDED: "no layer was returned to float: --max-drop is met on the validation samples",
    Note.RETURNED_TO_FLOAT: "{count} of {total} layers returned to float to meet --max-drop: {names}",
    Note.HOLDS_USER_DATA: (
        "the reproducer's .npz files hold your --inputs, or values computed from them: look before you share it"
    ),
    Note.FAILS_TOO: "{backends} {verb} the model too: name it second to narrow that",
    Note.OTHERS_TENSORS: "{backends} cannot give every inner tensor, so those of {other} are used",
    Note.SEARCH_CUT_SHORT: "the search stopped at its limit of compiles, so fewer of these nodes may show it too",
    Note.PLOT_INCOMPLETE: "the plot is incomplete: a backend fails when every tensor is made an output",
    Note.SCRIPT_CANNOT_RUN: "repro.py cannot run {backends}, which takes this model only through Lockstep",
    Note.STOCK_SHOWS_IT: "{engine}:stock shows it too, so the cause lies in the engine",
    Note.STOCK_HIDES_IT: "{engine}:stock does not show it, so the cause is a pass, schedule or kernel beyond it",
    Note.NO_THIRD_OPINION: "ONNX's reference evaluator gives no third opinion: {message}",
    Note.LOCATED_IN_REWRITE: "{backends} refuses the model, so both backends run Lockstep's rewrite of it here",
    Note.DIFFERS_FROM_EXPECTED: "{backends} {backends:differs|differ} from --expected",
    Note.NO_SUBMODULE: "the submodule at which it parts is unknown: {message}",
    Note.BOTH_FILES: "{folder}/ holds that layer of each file, its inputs, and the command that compares the two",
    Note.CUT_BY_NAMES: "two models are cut only at the tensors that have the same name in both",
}


class _Formatter(string.Formatter):
    """Lists a list's items, and adds two formats.

    `{x:a|b}` gives b for true and for several items, and else a. `{x:a?b}` gives x between a and b, unless x is empty.
    """

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if isinstance(value, list):
            return [self.convert_field(item, conversion) for item in value]
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            is_second = len(value) > 1 if isinstance(value, list) else bool(value)
            return format_spec.split("|")[is_second]
        if "?" in format_spec:
            return format_spec.replace("?", self.format_field(value, "")) if value else ""
        if isinstance(value, dict):
            return ", ".join(f"{name}={item}" for name, item in value.items())
        if isinstance(value, list):
            items = [self.format_field(item, "") for item in value]
            return " or ".join(items) if format_spec == "or" else listed(items)
        return format(value, format_spec)


def sentence(diagnostic: Diagnostic) -> str:
    """Returns its stored text if it has one, since another release may have made it."""
    return diagnostic.text or filled(TEMPLATES[diagnostic.kind], diagnostic)


def filled(template: str, diagnostic: Diagnostic) -> str:
    return _Formatter().format(template, backends=diagnostic.backends, output=diagnostic.output, **diagnostic.facts)


def worded(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [replace(one, text=sentence(one)) for one in diagnostics]


def add(record: Diagnosed, *diagnostics: Diagnostic) -> None:
    """Adds diagnostics to a stored record, with their sentences."""
    for one in worded(diagnostics):
        record.keep(one)
