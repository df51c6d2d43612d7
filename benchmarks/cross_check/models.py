"""Lists the benchmark's models, and saves each in a folder of its own, with the data that it runs on."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import synthetic
from building import to_float16
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data

from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec
from lockstep._models.fetching import fetch_model
from lockstep._models.hub import FOR_DATA
from lockstep._onnx.model import load_model, load_whole
from lockstep._runtime.pool import ServicePool

_MINILM = "Xenova/all-MiniLM-L6-v2"
# The first is reported on. Any other seed takes the second, on which limits may be chosen.
_RESNETS = ("microsoft/resnet-50", "timm/resnet18.a1_in1k")
# These make three batches of four, all with some padding.
_SENTENCES = """\
The train to Lisbon leaves at a quarter past nine.
Can I return these shoes without a receipt?
Heavy rain is expected across the north of the country on Thursday, with a risk of flooding.
It works.
She planted tomatoes, beans and two rows of potatoes behind the house.
The compiler reported three warnings and no errors.
Why is the sky blue?
Interest rates were left unchanged, although two members voted for a cut.
Add the flour slowly and stir until the sauce thickens.
Our flight was cancelled, so we spent the night at the airport.
Thanks for your help!
The patient was given antibiotics and went home after four days.
"""


@dataclass(frozen=True)
class Subject:
    """Describes a saved model, with the options that it runs with."""

    name: str
    precision: str
    path: Path
    inputs: Path | None = None
    batch_size: int | None = None
    length: int | None = None

    def spec(self) -> CaseSpec:
        sources, dims = (self.inputs,) if self.inputs else (), {"sequence_length": self.length} if self.length else {}
        return CaseSpec.of(self.path, sources=sources, batch_size=self.batch_size, dims=dims)

    def command(self, backends: Sequence[str]) -> str:
        flags = {"--inputs ": self.inputs, "--batch-size ": self.batch_size, "--dim sequence_length=": self.length}
        given = [*(f"{flag}{value}" for flag, value in flags.items() if value), *(f"-b {one}" for one in backends)]
        return " ".join([f"lockstep run {self.path}", *given, "--launcher local --warmup 0 --iterations 1"])


def _fetched(repository: str, folder: Path, pool: ServicePool) -> onnx.ModelProto:
    """Returns a model from the hub, and puts its tokenizer or its preprocessing into `folder`."""
    source = fetch_model(CaseSpec.of(f"hf:{repository}"), pool, Progress())
    for path in (source.folders[0] / name for name in FOR_DATA):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    return load_whole(load_model(source.path))


def _save_photographs(folder: Path, names: Sequence[str]) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        Image.fromarray(getattr(data, name)()).save(folder / f"{name}.png")


def _quantized(model: onnx.ModelProto, folder: Path, calibration: Path) -> onnx.ModelProto:
    onnx.save(model, folder / "float32.onnx")
    command = [sys.executable, "-m", "lockstep", "compress", str(folder / "float32.onnx"), "--quantize"]
    command += [f"--calibration-data={calibration}", f"--out={folder / 'report'}", f"--export={folder / 'export'}"]
    subprocess.run([*command, "--launcher=local", "--warmup=0", "--iterations=3"], stdout=sys.stderr, check=True)
    return onnx.load(folder / "export" / "model.onnx")


def _minilm(precision: str, seed: int, folder: Path, pool: ServicePool) -> onnx.ModelProto:
    model = _fetched(_MINILM, folder, pool)
    (folder / "sentences.txt").write_text(_SENTENCES, encoding="utf-8")
    return onnx.load(hf_hub_download(_MINILM, "onnx/model_quantized.onnx")) if precision == "int8" else model


def _resnet(precision: str, seed: int, folder: Path, pool: ServicePool) -> onnx.ModelProto:
    model = _fetched(_RESNETS[bool(seed)], folder, pool)
    if precision != "float32":  # The float32 model runs on generated inputs.
        _save_photographs(folder / "photographs", ["astronaut", "chelsea", "coffee"])
    if precision == "int8":
        _save_photographs(folder / "calibration", ["astronaut", "chelsea", "coffee", "rocket"])
        return _quantized(model, folder, folder / "calibration")
    return model


_Maker = Callable[[str, int, Path, ServicePool], onnx.ModelProto]


def _synthetic(build: Callable[[int], onnx.ModelProto]) -> _Maker:
    def make(precision: str, seed: int, folder: Path, _: ServicePool) -> onnx.ModelProto:
        model = build(seed)
        if precision != "int8":
            return model
        [value] = model.graph.input
        shape = [32, *(dim.dim_value for dim in value.type.tensor_type.shape.dim[1:])]
        (folder / "calibration").mkdir(exist_ok=True)
        for index, sample in enumerate(np.random.default_rng(0).standard_normal(shape, np.float32)):
            np.savez(folder / "calibration" / f"{index}.npz", **{value.name: sample[None]})
        return _quantized(model, folder, folder / "calibration")

    return make


_ALL = ("float32", "float16", "int8")
_FAMILIES: dict[str, tuple[_Maker, Sequence[str]]] = {
    "mobilenet": (_synthetic(synthetic.mobilenet), _ALL),
    "unet": (_synthetic(synthetic.unet), ["float32", "float16"]),
    "rnn": (_synthetic(synthetic.rnn), ["float32"]),
    "detector": (_synthetic(synthetic.detector), ["float32"]),
    "upscaler": (_synthetic(synthetic.upscaler), ["float32"]),
    "segmenter": (_synthetic(synthetic.segmenter), ["float32"]),
    "decoder": (_synthetic(synthetic.decoder), ["float32", "float16"]),
    "minilm": (_minilm, _ALL),
    "resnet50": (_resnet, _ALL),
}
MODELS = [f"{family}-{precision}" for family, (_, precisions) in _FAMILIES.items() for precision in precisions]


def saved(name: str, seed: int, root: Path, pool: ServicePool) -> Subject:
    """Makes one of MODELS, unless an earlier run has left it under `root`."""
    (family, precision), folder = name.split("-"), root / name
    if not (path := folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = _FAMILIES[family][0](precision, seed, folder, pool)
        onnx.save(to_float16(model) if precision == "float16" else model, folder / "partial.onnx")
        (folder / "partial.onnx").rename(path)
    if (folder / "sentences.txt").exists():
        return Subject(name, precision, path, folder / "sentences.txt", batch_size=4, length=24)
    return Subject(name, precision, path, folder / "photographs" if (folder / "photographs").exists() else None)
