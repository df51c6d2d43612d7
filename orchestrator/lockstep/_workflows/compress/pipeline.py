"""Runs the compression stages in order, and records them in the report."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lockstep import __version__
from lockstep._base.artifacts import ArtifactFile
from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.diagnostics import Note
from lockstep._base.errors import UsageError
from lockstep._check.accuracy import missed_gates
from lockstep._check.classifiers import has_top1
from lockstep._check.metric import load_metric
from lockstep._config.compression import Recipe
from lockstep._config.specs import CaseSpec
from lockstep._data.generate import generate_inputs
from lockstep._engines.backends import parse_backend
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.precision import is_quantized
from lockstep._onnx.shapes import resolve_shapes
from lockstep._render import stages
from lockstep._render.sentences import add
from lockstep._runtime.client import Client
from lockstep._runtime.pool import ServicePool
from lockstep._schema.compression import ChannelGroup, Compression, LayerSensitivity, Stage
from lockstep._schema.outputs import Accuracy
from lockstep._workflows.compress.data import Dataset, Row, RowFile, batched, rows_of, spool
from lockstep._workflows.compress.float_layers import fewest_that_suffice
from lockstep._workflows.compress.held_out import HeldOut
from lockstep._workflows.compress.scoring import Infer, Scorer, filled_up, running, widest_batch
from lockstep_proto._tensors import Tensors

# Takes a step's title, its tool, its settings, its data and the folder of the step before. Returns its own folder.
StepRunner = Callable[[str, str, Mapping[str, Any], RowFile, Path | None], Path]
_INPUT_SETS = 3
# This is protobuf's limit, less room for the graph.
_LARGEST_MODEL = 2_100_000_000


@dataclass(frozen=True)
class Data:
    calibration: Dataset | None = None
    train: Dataset | None = None
    test: Dataset | None = None
    validation: Dataset | None = None


class Pipeline:
    """Has ONNX Runtime score every stage as an ONNX file, so that only the model differs between them."""

    def __init__(
        self, spec: CaseSpec, baseline: Model, recipe: Recipe, data: Data, record: Compression, scratch: Path
    ) -> None:
        self.spec, self.baseline, self.model, self.record = spec, baseline, baseline, record
        # These are the measurements of `model`, and the folder of the last step.
        self.stage = Stage(name="baseline")
        self.folder: Path | None = None
        self._recipe = recipe
        self.judging_backend = parse_backend(plain_engine().name)
        self._check(data)
        held_out = HeldOut(data.test or ())
        notes = held_out.notes
        first = data.test or data.calibration or data.train
        self.shapes = first.shapes if first else resolve_shapes(baseline, spec.inputs.shape)
        if recipe.distill and (train := data.train):
            self._train = held_out.spool_others(train, None, scratch / "train", train.flag)
            if not self._train.count:
                raise UsageError(f"{train.flag}: every sample is in the test data too, which training must not see")
        if given := data.calibration or data.train or (data.test if recipe.needs_samples else None):
            count, folder = recipe.calibration_samples, scratch / "calibration"
            self.calibration = held_out.spool_others(given.shuffled(count), count, folder, given.flag)
            if not self.calibration.count:
                self.calibration = held_out.take_for_calibration(given.shuffled(count), count, folder, given.flag)
            notes.append(Note.CALIBRATION.of(count=self.calibration.count, flag=given.flag))
        else:
            made = generate_inputs(baseline, self.shapes, spec)
            rows = (row for inputs in made for row in rows_of(inputs, self.batch_size))
            self.calibration = spool(rows, scratch / "calibration", "a generated input", is_real=False)
        if recipe.return_to_float:
            own = data.validation
            self._validation = held_out.others_of(own, own.flag) if own else held_out.take_for_validation()
        if data.test:
            notes.append(Note.TEST_DATA.of(flag=data.test.flag, summary=data.test.summary()))
        else:
            notes.append(Note.NO_TEST_DATA.of(has_samples=bool(given)))
        add(record, *notes)
        scored: Iterable[Row] = held_out if data.test else self.calibration
        self._data_sha256 = held_out.sha256 if data.test else HeldOut(scored).sha256
        batches = itertools.islice(batched(scored, self.batch_size), _INPUT_SETS)
        self.input_sets = [filled_up(batch.inputs, self.batch_size) for batch in batches]
        # A dynamic range is that of the whole batch, so a wider one would be rounded otherwise.
        is_dynamic = recipe.quantize and recipe.quantize.dynamic
        size = self.batch_size if is_dynamic else widest_batch(baseline, self.input_sets[0])
        metric = load_metric(spec.check.metric) if spec.check.metric else None
        has_labels = bool(data.test and data.test.has_labels)
        is_classifier = has_top1(baseline, spec.check, has_labels=has_labels)
        self.scorer = Scorer(scored, size, baseline.scores, metric, has_labels, compares_top1=is_classifier)
        record.metric = metric.name if metric else None

    @property
    def batch_size(self) -> int:
        return next((shape[0] for shape in self.shapes.by_input.values() if shape), 1)

    def _check(self, data: Data) -> None:
        recipe, model = self._recipe, self.baseline
        if not model.files:
            raise UsageError(f"{self.spec.model.source}: compressing needs an ONNX form of it, but {model.refusal}")
        if not model.inputs:
            raise UsageError(f"{self.spec.model.source} has no inputs")
        if model.size_bytes > _LARGEST_MODEL:
            raise UsageError(f"{self.spec.model.source} is over the limit of 2.1 GB for a model that is compressed")
        if is_quantized(model.graph):
            raise UsageError(f"{self.spec.model.source} is quantized already: compress the float model")
        if recipe.needs_samples and not (data.calibration or data.train or data.test):
            raise UsageError("calibrating and the gym need samples: pass --calibration-data")
        if recipe.distill and not data.train:
            raise UsageError("distilling needs samples: pass --train-data")
        if recipe.return_to_float and self.spec.check.max_drop is None:
            raise UsageError("--return-to-float goes on until a limit is met: pass --max-drop")
        if data.validation and not data.validation.has_labels:
            raise UsageError("--validation-data needs labels of its own: class folders, or an .npz file that has them")
        if self.spec.check.needs_labels and not (data.test and data.test.has_labels):
            raise UsageError("accuracy needs labels: pass --test-data, with --labels")

    def judged(
        self, model: Model, like: Tensors, client: Client, *, is_plain: bool = False
    ) -> contextlib.AbstractContextManager[Infer]:
        backend = self.judging_backend
        if is_plain:
            backend = replace(backend, options=plain_engine().plain_options or {})
        return running(model, like, backend, client, self.spec.updated(device="cpu"))

    def judge(self, services: ServicePool) -> Client:
        return services.client_for(self.judging_backend)

    def measure(self, name: str, model: Model, services: ServicePool) -> Stage:
        """Adds a stage to the record. The first must be the baseline."""
        client = self.judge(services)

        def score() -> Stage:
            like = filled_up(self.input_sets[0], self.scorer.batch_size)
            with services.progress.step(f"Measuring {name}") as update, self.judged(model, like, client) as infer:
                return self.scorer.score(name, infer, update)

        def keep(folder: Path) -> None:
            (folder / "stage.json").write_text(score().model_dump_json(), encoding="utf-8")

        # The scorer needs the first stage's outputs, and a metric may have changed.
        if not self.record.stages or self.spec.check.metric:
            stage = score()
        else:
            hashes = [ArtifactFile.digest_of(one.files) for one in (self.baseline, model)]
            judge_version = client.description.version
            key = fingerprint(name, __version__, hashes, self._data_sha256, self.scorer.batch_size, judge_version)
            kept = build_once(cache_root() / "models" / f"score-{key}", keep)
            stage = Stage.model_validate_json((kept / "stage.json").read_bytes())
        stage.size_bytes = model.size_bytes
        stage.macs = self.record.stages[-1].macs if self.record.stages else None
        self.record.stages.append(stage)
        self.model, self.stage = model, stage
        services.progress.say(f"{name}: {stages.in_a_line(self.record, stage)}")
        return stage

    def _steps(self, tool: str) -> Sequence[tuple[str, str, Mapping[str, Any], RowFile]]:
        steps = [(tool, tool, asdict(getattr(self._recipe, tool)), self.calibration)]
        if distill := self._recipe.distill:
            settings = asdict(distill) | {"seed": self.spec.inputs.seed}
            for epoch in range(1, distill.epochs + 1):
                title = f"distill after {tool}, epoch {epoch}"
                steps.append((title, "distill", settings | {"epoch": epoch}, self._train))
        return steps

    def optimize(self, run_step: StepRunner, services: ServicePool) -> None:
        """Runs the tools. Distilling follows each, so the quantizer calibrates on weights that have recovered."""
        record = self.record
        self.measure("baseline", self.baseline, services)
        for tool in (tool for tool in ("prune", "quantize") if getattr(self._recipe, tool)):
            undistilled = None
            for title, name, settings, rows in self._steps(tool):
                self.folder = run_step(title, name, settings, rows, self.folder)
                details = json.loads((self.folder / "details.json").read_text(encoding="utf-8"))
                record.channels += [ChannelGroup(**group) for group in details.get("channels", ())]
                record.sensitivity += [LayerSensitivity(**layer) for layer in details.get("sensitivity", ())]
                stage = self.measure(title, load_model(self.folder / "model.onnx"), services)
                stage.macs = details.get("macs", stage.macs)
                record.stages[0].macs = record.stages[0].macs or details.get("macs_before")
                undistilled = undistilled or (self.folder, self.model, stage)
            if undistilled and not details.get("has_helped", True):
                self.folder, self.model, self.stage = undistilled
                add(record, Note.DISTILLING_DROPPED.of(tool=tool))
        if self._recipe.return_to_float:
            self._return_to_float(run_step, services)

    def _return_to_float(self, run_step: StepRunner, services: ServicePool) -> None:
        """Chooses on the validation samples alone. The test sees only the result."""
        record, quantized = self.record, self.folder
        assert quantized
        layers = sorted((x for x in record.sensitivity if x.quantized), key=lambda x: -(x.rel_rms or 0))
        check = self.spec.check.updated(min_accuracy=None)
        size = self.scorer.batch_size

        def accuracy(name: str, model: Model) -> Accuracy | None:
            scorer = Scorer(self._validation, size, model.scores, self.scorer.metric, True, compares_top1=False)
            with (
                services.progress.step(f"Validating {name}") as update,
                self.judged(model, filled_up(self.input_sets[0], size), self.judge(services)) as infer,
                contextlib.closing(scorer),
            ):
                return scorer.score(name, infer, update).accuracy

        # These are keyed by the count of layers that are back in float.
        folders = {0: quantized}

        def suffices(count: int) -> bool:
            title = f"{count} more in float"
            if count:
                settings = {"layers": [[x.kind, x.index] for x in layers[:count]]}
                folders[count] = run_step(title, "unquantize", settings, self.calibration, quantized)
            found = {"baseline": baseline, "": accuracy(title, load_model(folders[count] / "model.onnx"))}
            return not missed_gates(found, "baseline", [""], check, record.metric)

        baseline = accuracy("the baseline", self.baseline)
        if (count := fewest_that_suffice(suffices, len(layers) - 1)) is None:
            add(record, Note.FLOAT_CANNOT_HELP.of())
        elif not count:
            add(record, Note.FLOAT_NOT_NEEDED.of())
        else:
            for layer in layers[:count]:
                layer.quantized = False
            names = [layer.name for layer in layers[:count]]
            add(record, Note.RETURNED_TO_FLOAT.of(count=count, total=len(layers), names=names))
            self.folder = folders[count]
            self.measure("return to float", load_model(self.folder / "model.onnx"), services)
