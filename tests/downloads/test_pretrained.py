"""Pretrained models from Hugging Face."""

import contextlib
import json
import random

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data, transform

from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.fetching import fetch_model
from lockstep._onnx.topology import Topology
from lockstep._runtime.pool import ServicePool
from support import ENGINES, assert_all_agree, read_json

pytestmark = pytest.mark.full


def test_a_photograph_of_a_cup_of_coffee_is_espresso_on_every_engine(lockstep, tmp_path):
    pixels = transform.resize(data.coffee()[:, 100:500], (224, 224))
    normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.savez(tmp_path / "in.npz", pixel_values=normalised.transpose(2, 0, 1)[None].astype(np.float32))
    outcome = lockstep.run("hf:microsoft/resnet-50", *ENGINES, flags=["--inputs", "in.npz", "--save-outputs"])
    assert_all_agree(outcome)
    with open(hf_hub_download("microsoft/resnet-50", "config.json")) as config:  # noqa: PTH123
        labels = json.load(config)["id2label"]
    logits = [np.load(outcome.folder / result["outputs_file"])["logits"] for result in outcome.case["results"]]
    assert [labels[str(one.argmax())] for one in logits] == ["espresso"] * len(ENGINES)


def test_the_full_suite(lockstep, launcher):
    assert_all_agree(lockstep.run("full", *ENGINES, command="suite", launcher=launcher, iterations=1))


def _joined_pairs(path):
    """Each node that computes on floats, with the node before it where it is that node's only reader."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    wiring = Topology(graph, (), with_dead_ends=False)
    floats = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    nodes = [node for node in graph.node if node.output[0] in floats - wiring.static]
    makers = {node.output[0]: node for node in nodes}
    return [
        (next((makers[x].name for x in node.input if x in makers and len(wiring.readers[x]) == 1), None), node.name)
        for node in nodes
        # A mask holds nothing but zeros and huge numbers, which no factor changes.
        if "attention_mask" not in _inputs_behind(wiring, node) or len(_inputs_behind(wiring, node)) > 1
    ]


def _inputs_behind(wiring, node):
    behind = wiring.ancestors(node.output)
    return {name for index in behind for name in wiring.reads[index]} - wiring.maker.keys() - wiring.static


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", ["hf:microsoft/resnet-50", "hf:Xenova/all-MiniLM-L6-v2"])
def test_a_fault_at_a_random_depth_is_located_in_thirty_compiles(lockstep, model, seed):
    with contextlib.closing(ServicePool(RunSettings("local", 900), Progress())) as services:
        pairs = _joined_pairs(fetch_model(CaseSpec.of(model), services, Progress()).path)
    needs_fusion = seed % 2
    before, node = random.Random(seed).choice([pair for pair in pairs if pair[0] or not needs_fusion])
    fault = f"planted:node='{node}',fault=-1.5" + f",after='{before}'" * needs_fusion
    outcome = lockstep.run(model, "onnxruntime", fault, command="locate", iterations=None)
    found = read_json(outcome.folder / "locate.json")
    print(f"{model}: {found['cause']} at {[one['index'] for one in found['nodes']]} in {found['compiles']} compiles")
    assert [one["name"] for one in found["nodes"]] == [before] * needs_fusion + [node], outcome
    assert found["cause"] == ("fusion" if needs_fusion else "operator")
    assert found["confirmed"] is True
    assert found["compiles"] <= 30


def test_a_folder_of_photographs_is_prepared_and_labelled_by_the_models_own_config(lockstep, tmp_path):
    for name, pixels in (("espresso", data.coffee()), ("Egyptian_cat", data.chelsea()), ("goldfish", data.rocket())):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / name / "one.jpg")
    outcome = lockstep.run("hf:microsoft/resnet-50", "onnxruntime", "pytorch", flags=["--inputs", "photos", "-v"])
    assert_all_agree(outcome)
    assert "the model's own ConvNextImageProcessor, which gives 224x224" in outcome.text
    assert [result["accuracy"]["top5"] for result in outcome.case["results"]] == [2 / 3] * 2


def test_a_text_model_is_exported_and_reads_text(lockstep, tmp_path):
    (tmp_path / "reviews.txt").write_text("A wonderful, moving film.\nDull, and far too long.\nI loved it!\n")
    (tmp_path / "labels.txt").write_text("positive\nnegative\npositive\n")
    flags = ["--inputs", "reviews.txt", "--labels", "labels.txt", "--dim", "sequence_length=16", "--min-accuracy", 100]
    assert_all_agree(
        lockstep.run("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", *ENGINES, flags=flags)
    )
