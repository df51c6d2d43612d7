"""Models from mmpretrain's configs, judged by mmpretrain itself."""

import json
import os
import subprocess

import numpy as np
import PIL
import pytest
from PIL import Image

from lockstep._base.progress import Progress
from lockstep._data.images import ImageInput
from lockstep._data.mm_pipelines import config_preprocessing
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engines_and_tools
from lockstep._onnx.model import ModelInput
from lockstep._runtime.environments.indexes import uv_pip
from lockstep._runtime.launchers.local import LocalLauncher
from support import assert_all_agree

pytestmark = pytest.mark.full

CONFIG = """
_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'
model = dict(head=dict(num_classes=7))
test_dataloader = dict(dataset=dict(pipeline=[dict(type='LoadImageFromFile'), {steps}, dict(type='PackInputs')]))
"""
CROP = "dict(type='CenterCrop', crop_size=64)"
PIPELINES = {
    "opencv": f"dict(type='ResizeEdge', scale=73, edge='short'), {CROP}",
    "pillow": f"dict(type='ResizeEdge', scale=73, backend='pillow', interpolation='bicubic'), {CROP}",
    "squashed": "dict(type='Resize', scale=(80, 64), interpolation='bicubic')",
    "efficientnet": "dict(type='EfficientNetCenterCrop', crop_size=64, backend='pillow')",
}
# This saves a checkpoint as training does, and then gives mmpretrain's own tensors and logits.
ORACLE = """
import os, numpy as np, torch
from mmengine import Config
from mmengine.dataset import Compose, default_collate
from mmengine.logging import HistoryBuffer
from mmengine.registry import init_default_scope
from mmpretrain import get_model

class Trap:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("trapped"),)

config = Config.fromfile("net.py")
model = get_model(config).eval()
for name, buffer in model.named_buffers():
    if "running" in name:
        buffer.uniform_(0.5, 1)
meta = {"config": config, "seed": np.int64(3), "trap": Trap()}
hub = {"loss": HistoryBuffer([1.0], [1])}
torch.save({"meta": meta, "message_hub": hub, "state_dict": model.state_dict()}, "net.pth")
torch.save({"state_dict": {"other": torch.ones(1)}}, "other.pth")
init_default_scope("mmpretrain")
pipeline = Compose(config.test_dataloader.dataset.pipeline)
batch = default_collate([pipeline({"img_path": f"images/{name}"}) for name in sorted(os.listdir("images"))])
pixels = model.data_preprocessor(batch)["inputs"]
with torch.no_grad():
    np.savez("oracle.npz", pixels=pixels, logits=model(pixels))
"""


def mmpretrain_python():
    tool = engines_and_tools()["mmpretrain"]
    return LocalLauncher(Progress()).build(Backend(tool.name, tool.name, tool, tool.version))


def prepare(folder, steps):
    (folder / "net.py").write_text(CONFIG.format(steps=steps))
    (folder / "images").mkdir()
    for seed, size in enumerate([(131, 200), (317, 150), (50, 61)]):
        noise = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(noise).save(folder / f"images/{seed}.png")
    # Pillow 13 resizes a tall image in another order than its predecessors, so both sides get the same release.
    python, pillow = mmpretrain_python(), folder / "pillow"
    uv_pip("install", f"--python={python}", f"--target={pillow}", f"pillow=={PIL.__version__}", purpose="get Pillow")
    subprocess.run([python, "-c", ORACLE], cwd=folder, env=os.environ | {"PYTHONPATH": str(pillow)}, check=True)
    return np.load(folder / "oracle.npz")


@pytest.mark.parametrize("name", PIPELINES)
def test_the_test_pipeline_gives_mmpretrains_tensors(tmp_path, name):
    oracle = prepare(tmp_path, PIPELINES[name])["pixels"]
    dump = "import json, mmengine; print(json.dumps(mmengine.Config.fromfile('net.py').to_dict()))"
    config, notes = json.loads(subprocess.check_output([mmpretrain_python(), "-c", dump], cwd=tmp_path)), []
    steps = config_preprocessing(config, notes)
    spec, shape = ModelInput("x", "float32", None), (1, 3, *steps.size)
    encoder = ImageInput(spec, shape, 3, steps.size, False, steps, is_batched=True, takes_any_size=False)
    ours = np.stack([encoder.tensor(Image.open(path)) for path in sorted((tmp_path / "images").iterdir())])
    # OpenCV computes in fixed point, so its pixels can be one level off.
    np.testing.assert_allclose(ours, oracle, atol=1e-5 if "pillow" in PIPELINES[name] else 1.01 / 57)
    assert notes == []


def test_run_builds_the_model_and_runs_no_code_of_the_checkpoint(lockstep, launcher, tmp_path):
    oracle = prepare(tmp_path, PIPELINES["pillow"])
    flags = ["--weights", "net.pth", "--inputs", "images", "--batch-size", 3, "--save-outputs"]
    outcome = lockstep.run("mm:net.py", "pytorch", "onnxruntime", "tvm", flags=flags, launcher=launcher)
    assert_all_agree(outcome)
    logits = np.load(outcome.folder / outcome.results["tvm"]["outputs_file"])["logits"]
    np.testing.assert_allclose(logits, oracle["logits"], atol=1e-4 * np.abs(oracle["logits"]).max())
    assert not (tmp_path / "trapped").exists()
    wrong = lockstep.run("mm:net.py", "pytorch", flags=["--weights", "other.pth"], launcher=launcher)
    assert (wrong.code, "other.pth lacks backbone.conv1.weight" in wrong.text) == (2, True), wrong


def test_profile_takes_a_checkpoint(lockstep, tmp_path):
    oracle = prepare(tmp_path, PIPELINES["pillow"])
    (tmp_path / "deploy.py").write_text("backend_config = dict(type='onnxruntime')\n")
    words = ["deploy.py", "net.py", "images", "--model", "net.pth", "--num-iter", 2, "--warmup", 0]
    outcome = lockstep("profile", *words, "--launcher", "local", "--out", "out", "--save-outputs")
    assert outcome.code == 0, outcome
    [logits] = np.load(outcome.folder / outcome.results["pytorch"]["outputs_file"])["logits"]
    assert np.abs(oracle["logits"] - logits).max(axis=1).min() < 1e-4 * np.abs(logits).max()


def test_a_compiled_operator_is_refused_by_name(lockstep, tmp_path):
    deformable = "model = dict(backbone=dict(conv_cfg=dict(type='DCNv2')))"
    (tmp_path / "net.py").write_text(f"_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'\n{deformable}\n")
    outcome = lockstep.run("mm:net.py", "pytorch")
    assert (outcome.code, "mmcv's compiled operator DCNv2" in outcome.text) == (2, True), outcome


def test_custom_imports_are_followed_from_the_projects_root(lockstep, tmp_path):
    for folder in ("configs", "own"):
        (tmp_path / folder).mkdir()
    (tmp_path / "own" / "__init__.py").write_text("from .net import Mine")
    (tmp_path / "own" / "net.py").write_text(
        "import torch\nfrom mmpretrain.registry import MODELS\n@MODELS.register_module()\n"
        "class Mine(torch.nn.Module):\n    def forward(self, x):\n        return (x.mean((2, 3)),)\n"
    )
    model = "model = dict(type='ImageClassifier', backbone=dict(type='Mine'), head=dict(type='ClsHead'))"
    (tmp_path / "configs" / "a.py").write_text(f"custom_imports = dict(imports=['own'])\n{model}")
    (tmp_path / "configs" / "b.py").write_text(f"custom_imports = dict(imports=['gone'])\n{model}")
    assert_all_agree(lockstep.run("mm:configs/a.py", "onnxruntime", "pytorch"))
    assert "its custom_imports fail: No module named 'gone'" in lockstep.run("mm:configs/b.py", "pytorch").text
