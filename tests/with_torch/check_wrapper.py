"""TorchWrapper. test_torch_wrapper.py runs this file where PyTorch is."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lockstep
from lockstep_msc import MSCStage, ToolType, TorchWrapper
from models import small

IMAGES = torch.randn(192, 1, 8, 8, generator=torch.Generator().manual_seed(0))
UNSEEN = torch.randn(37, 1, 8, 8, generator=torch.Generator().manual_seed(1))
QUICKLY = {"launcher": "local", "max_time": 0.2, "verbose": "critical"}


def distance(ours, theirs):
    return float((ours - theirs).detach().norm() / theirs.detach().norm())


def config(**changes):
    dataset = {
        MSCStage.PREPARE: {"loader": lambda: ({"input": image[None]} for image in IMAGES)},
        MSCStage.DISTILL: {"loader": lambda: ({"input": batch} for batch in IMAGES.split(32))},
    }
    arguments = {"inputs": [("input", [1, 1, 8, 8], "float32")], "outputs": ["output"], "dataset": dataset}
    return TorchWrapper.create_config(**arguments | QUICKLY | changes)


@pytest.mark.full
def test_an_msc_script_prunes_quantizes_distills_trains_compiles_and_exports(tmp_path, capfd):
    original = small.residual()[0]
    before, expected = {name: x.clone() for name, x in original.state_dict().items()}, original(UNSEEN).detach()
    options = {"optimizer": "adam", "opt_config": {"lr": 1e-4, "weight_decay": 0.001, "betas": (0.9, 0.99)}}
    tools = [(ToolType.PRUNER, "default"), (ToolType.QUANTIZER, "default"), (ToolType.DISTILLER, {"options": options})]
    model = TorchWrapper(original, config(compile_type="tvm", tools=tools, skip_config={"all": "check"}))
    assert torch.equal(model(UNSEEN), expected)

    assert model.optimize().cpu().float() is model
    assert sum(x.numel() for x in model.parameters()) < 0.6 * sum(x.numel() for x in original.parameters())
    assert 0 < distance(model(UNSEEN), expected) < 0.3
    optimizer, wanted = torch.optim.Adam(model.train().parameters(), lr=3e-3), torch.full((len(IMAGES),), 3)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(IMAGES), wanted).backward()
        optimizer.step()
    trained = model.eval()(UNSEEN)
    assert (trained.argmax(1) == 3).all()
    assert not (expected.argmax(1) == 3).all()

    model.compile()
    assert distance(model(UNSEEN), trained) < 0.01
    assert [stage.name for stage in model.report.compression.stages][-2:] == ["trained", "compiled for tvm"]
    assert model.report.exit_code == 0
    with pytest.raises(lockstep.UsageError, match="cannot be trained any more"):
        model.train()
    path = model.export(tmp_path / "export")
    model.close()
    assert all(torch.equal(x, before[name]) for name, x in original.state_dict().items())
    assert (Path(path) / "compiled" / "tvm" / "model.so").exists()
    assert "Measuring" not in capfd.readouterr().err
    lockstep.assert_agree(lockstep.run(path, iterations=1, launcher="local"))


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small.residual()[0]

    def forward(self, image, scale=None, normalise=False):
        scores = self.body(image) * scale
        return {"scores": scores, "extra": (scores.sum(1), "text")}


@pytest.mark.parametrize("compile_type", ["onnxruntime", *(kind for kind in ("torch", "megengine"))])
def test_dynamic_keeps_the_models_own_signature_at_any_batch_size(compile_type, tmp_path):
    original, scales = Masked().eval(), torch.rand(len(IMAGES), 1) + 1
    labels = original(UNSEEN, scales[:37])["scores"].argmax(1)
    dataset = {
        MSCStage.PREPARE: {"loader": lambda: zip(IMAGES.split(5), scales.split(5), strict=True), "max_batch": 20},
        MSCStage.TEST: {"loader": lambda: [((UNSEEN, scales[:37]), labels)]},
    }
    model = TorchWrapper(
        original,
        config(
            inputs=[("input", [4, 1, 8, 8], "float32"), ("factor", [4, 1], "float32")],
            outputs=["scores", "total"],
            compile_type=compile_type,
            dataset=dataset,
            tools=[(ToolType.PRUNER, {"gym_configs": ["default"]})],
            dynamic=True,
            min_speedup=1000,
        ),
    )
    optimized = model.optimize()(UNSEEN, scale=scales[:37], normalise=False)
    with pytest.warns(UserWarning, match="below --min-speedup 1000"):
        model.compile()
    for count in (1, 4, 37):
        found = model(image=UNSEEN[:count], scale=scales[:count])
        assert distance(found["scores"], optimized["scores"][:count]) < 1e-5
        assert found["extra"][0].shape == (count,)
        assert found["extra"][1] == "text"
    with pytest.raises(lockstep.UsageError, match="'normalise' is none of the config's inputs"):
        model(UNSEEN, scales[:37], True)
    with pytest.raises(lockstep.UsageError, match="'input' is 37x1x8x4, but the config says Nx1x8x8"):
        model(UNSEEN[..., :4], scales[:37])
    assert model.report.exit_code == 1
    assert model.report.compression.stages[0].accuracy.top1 == 1.0
    path = model.export(tmp_path / "export.tar.gz")
    model.close()
    command = [sys.executable, "-m", "lockstep", "run", path, "--launcher=local", "--iterations=1", "--json"]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert json.loads(done.stdout)["cases"][0]["verdict"] == "agree"


def test_a_script_that_never_closes_ends_cleanly_resumes_and_keeps_a_model_that_does_not_compile(tmp_path):
    script = f"""
import sys, torch
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from lockstep_msc import ToolType, TorchWrapper
from models import small
settings = dict(tools=[(ToolType.PRUNER, "default")], launcher="local", max_time=0.2)
config = TorchWrapper.create_config([("x", [1, 1, 8, 8], "float32")], ["y"], sys.argv[1], **settings)
TorchWrapper(small.residual()[0], config).export(sys.argv[2])
"""
    for kind, name in (("onnxruntime", "good"), ("faulty:fault=refuse", "refused")):
        done = subprocess.run([sys.executable, "-c", script, kind, tmp_path / name], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        assert (tmp_path / name / "model.onnx").exists()
    assert "Resuming: prune" in done.stderr
    assert "the export has no compiled library" in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compile_type": "tensorrt"}, "tensorrt"),
        ({"inputs": [("input", [1, 3])]}, "is no triple"),
        ({"tools": [("tracker", "default")]}, "no tool 'tracker'"),
        ({"tools": [(ToolType.PRUNER, {"options": {"budjet": 1}})]}, "did you mean 'budget'"),
        ({"tools": [(ToolType.QUANTIZER, {"options": {"weight_bits": 9}})]}, "weight_bits must be at most 8, not 9"),
        ({"tools": [(ToolType.DISTILLER, "default")]}, "prune or quantize too"),
        ({"tools": [(ToolType.QUANTIZER, "default")], "dataset": {}}, "a loader for MSCStage.PREPARE"),
        ({"verbose": "debug:4"}, "verbose cannot be"),
        ({"max_drop": 1}, "MSCStage.TEST"),
    ],
)
def test_a_wrong_config_is_refused_at_once(changes, message):
    with pytest.raises(lockstep.UsageError, match=message):
        config(**changes)
