"""The compression tools. test_torch_wrapper.py runs this file where PyTorch is."""

from dataclasses import asdict

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from lockstep._config.compression import Pruning, Quantization
from lockstep._workflows.compress.data import rows_of, spool
from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.calibration import least_divergent_share, percentile_share
from lockstep_services.tools.compression.measures import ReferenceOutputs, count_macs
from lockstep_services.tools.compression.pruning import prune, weight_bytes
from lockstep_services.tools.compression.qdq import to_onnx
from lockstep_services.tools.compression.quantization import quantize
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.simulation import Simulation
from lockstep_services.tools.compression.steps import SelectedOutputs
from models import small
from support import Graph

IMAGES = np.random.default_rng(0).standard_normal((48, 1, 8, 8)).astype(np.float32)


def rows_for(folder, images=IMAGES, is_real=True):
    return Rows(spool(rows_of({"image": images}, len(images)), folder, "", is_real=is_real).folder)


@pytest.fixture
def rows(tmp_path):
    return rows_for(tmp_path)


def pruned(module, rows, batch=None, **settings):
    model, example = SelectedOutputs(module, [0], batch).eval(), rows.take(range(batch or 2))
    narrow, _, table = prune(model, example, rows, asdict(Pruning().with_options(settings)), lambda _: None)
    share = count_macs(narrow, example) / count_macs(model, example)
    return narrow, share, {row["name"].removeprefix("model."): row["after"] for row in table}


def test_macs_are_those_of_the_formula(rows):
    convolutions = 9 * (64 * (16 + 16 * 24 + 24 * 16) + 16 * 16 * 32)
    assert count_macs(small.Residual(), rows.take([0, 1])) == convolutions + 32 * 4
    dense = 8 * (8 * 16 + 16 * 48 + 2 * 16 * 128) + 16 * 4
    assert count_macs(small.Attending(), rows.take([0, 1])) == dense + 2 * 8 * 8 * 16


def test_both_sides_of_a_residual_link_lose_the_same_channels(rows):
    narrow, share, widths = pruned(small.residual()[0], rows)
    assert 0.4 < share <= 0.5
    assert narrow.model.stem[0].weight.shape[0] == narrow.model.outer[0].weight.shape[0] < 16
    assert len(widths) == 3
    assert narrow(*rows.take([0, 1, 2]))[0].shape == (3, 4)


def test_channels_are_followed_through_concatenation_groups_gates_and_flattening(rows):
    narrow, share, _ = pruned(small.Tangled(), rows)
    model = narrow.model
    assert 0.35 < share <= 0.5
    assert model.depthwise[0].groups == model.left[0].out_channels + model.right[0].out_channels < 32
    assert narrow(*rows.take([0, 1, 2]))[0].shape == (3, 4)


def test_coarse_widths_still_use_the_budget(rows):
    layers = [torch.nn.Conv2d(a, b, 3, padding=1) for a, b in ((1, 32), (32, 64), (64, 64), (64, 2))]
    for percent in (35, 50, 65):
        assert percent - 10 < 100 * pruned(torch.nn.Sequential(*layers), rows, budget=f"macs={percent}%")[1] <= percent


def test_a_size_in_the_code_and_attention_heads_are_left_whole(rows):
    assert [*pruned(small.SizeInTheCode(), rows, batch=1)[2]] == ["first.0"]
    assert [*pruned(small.Attending(), rows, budget="macs=70%")[2]] == ["mlp.0"]


def test_channels_that_only_training_reads_are_left_whole(rows):
    class WithAuxiliaryHead(small.Residual):
        def __init__(self):
            super().__init__()
            self.auxiliary = torch.nn.Conv2d(16, 4, 8)

        def forward(self, image):
            return (
                (super().forward(image), self.auxiliary(self.stem(image))) if self.training else super().forward(image)
            )

    narrow = pruned(WithAuxiliaryHead(), rows)[0].model
    assert narrow.train()(*rows.take([0, 1]))[1].shape == (2, 4, 1, 1)


def test_a_channel_that_repeats_another_costs_nothing_to_cut(tmp_path, rows):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3, bias=False), torch.nn.ReLU(), torch.nn.Conv2d(8, 3, 3))
    with torch.no_grad():
        model[0].weight[4:] = model[0].weight[:4] / 4
        model[2].weight[:, 4:] = model[2].weight[:, :4] / 2
    reference = ReferenceOutputs(SelectedOutputs(model, [0], None), rows)
    assert reference.error(pruned(model, rows)[0]) < 2e-3
    assert reference.error(pruned(model, rows_for(tmp_path / "made", is_real=False))[0]) > 2e-2


def test_the_gym_beats_uniform_pruning_within_the_same_budget(tmp_path, rows):
    model = small.residual()[0]
    model.outer[1].weight.data /= 20  # random layers all matter alike, and trained ones do not
    uniform, share, _ = pruned(model, rows)
    searched, searched_share, _ = pruned(model, rows, gym=True, budget=f"macs={share + 1e-6}")
    unseen = ReferenceOutputs(SelectedOutputs(model, [0], None), rows_for(tmp_path / "unseen", IMAGES[::-1] * -1))
    assert searched_share <= share + 1e-6
    assert unseen.error(searched) < 0.8 * unseen.error(uniform)


def test_budgets_of_size_and_budgets_out_of_reach(rows):
    model = small.residual()[0]
    assert 12_000 < weight_bytes(pruned(model, rows, budget="size=20kB")[0]) <= 20_000
    with pytest.raises(Unsupported, match=r"the budget is 100 MACs, and pruning gets no lower than"):
        pruned(model, rows, budget="macs=100")


def network():
    g = Graph(opset=19)
    x = g.Relu(g.Conv(g.input("image", "N", 1, 8, 8), g.weights(8, 1, 3, 3), pads=[1] * 4, name="stem"))
    y = g.Conv(x, g.weights(8, 8, 2, 2), g.weights(8), auto_pad="SAME_LOWER", name="body.0")
    x = g.MaxPool(g.Relu(g.Add(x, y)), kernel_shape=[2, 2], strides=[2, 2])
    dead = np.concatenate([np.zeros((1, 4, 3, 3)), g.random.standard_normal((5, 4, 3, 3)) / 6])
    x = g.Relu(g.Conv(x, dead, np.ones(6), group=2, pads=[0, 1, 1, 0], name="body.1"))
    x = g.Tanh(g.MatMul(g.Flatten(x), g.constant(g.random.standard_normal((54, 12)) / 20), name="hidden"))
    g.output(g.Gemm(x, g.weights(4, 12), g.weights(4), transB=1, name="head"))
    return g.model()


def quantized(rows, **settings):
    simulation = Simulation(network())
    table = quantize(simulation, rows, 1, asdict(Quantization().with_options(settings)), lambda _: None)
    return simulation, {row["name"]: row for row in table}


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def weights_of(model):
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    dequantized = [node for node in model.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in tensors]
    return [[tensors[name] for name in node.input[:2]] for node in dequantized if tensors[node.input[0]].ndim > 1]


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 0.03),
        ({"calibration": "max", "skip_conv": []}, 0.04),
        ({"calibration": "kl_divergence"}, 0.05),
        ({"calibration": "global_scale"}, 0.1),
        ({"weight_scale": "per_tensor", "weight_bits": 8}, 0.03),
        ({"weight_scale": "power2"}, 0.05),
        ({"weight_bits": 4, "activation_bits": 5}, 0.3),
        ({"dynamic": True}, 0.03),
    ],
    ids=str,
)
def test_the_file_computes_what_was_simulated_and_is_near_the_float_model(rows, settings, most):
    simulation, _ = quantized(rows, **settings)
    onnx.checker.check_model(model := to_onnx(simulation), full_check=True)
    [written], [original] = (ReferenceEvaluator(one).run(None, {"image": IMAGES}) for one in (model, network()))
    assert 1e-3 < distance(written, original) < most
    assert distance(simulation(torch.tensor(IMAGES))[0].detach().numpy(), written) < distance(written, original) / 5


def test_weights_cannot_saturate_unless_asked_and_scales_are_of_the_kind_asked(rows):
    for settings, top in (({}, 63), ({"weight_bits": 8}, 127), ({"weight_bits": 3}, 3)):
        found = weights_of(to_onnx(quantized(rows, **settings)[0]))
        assert [(codes.dtype, abs(codes).max(), scales.size) for codes, scales in found] == [
            (np.int8, top, channels) for channels in (8, 6, 12, 4)
        ]
    assert {scales.shape for _, scales in weights_of(to_onnx(quantized(rows, weight_scale="per_tensor")[0]))} == {()}
    powers = weights_of(to_onnx(quantized(rows, weight_scale="power2")[0]))
    assert {float(x) for _, scales in powers for x in np.frexp(scales)[0]} == {0.5}


def test_training_leaves_the_statistics_of_a_batch_norm_that_is_not_folded():
    g = Graph()
    x = g.BatchNormalization(g.Relu(g.input("image", "N", 1, 8, 8)), *[np.ones(1)] * 4)
    g.output(g.Conv(x, g.weights(2, 1, 3, 3)))
    simulation, images = Simulation(g.model()), torch.tensor(IMAGES)
    assert torch.equal(simulation(images)[0], simulation.train()(images)[0])


def test_global_scale_is_every_range(rows):
    ranges = quantized(rows, calibration="global_scale")[0].quantization.plan.ranges
    assert {tuple(one) for one in ranges.values()} == {(-8, 8), (0, 8)}


@pytest.mark.parametrize(
    ("settings", "in_float"),
    [
        ({}, ["stem"]),
        ({"skip_conv": []}, []),
        ({"skip_conv": ["body.*"], "skip_dense": [-1]}, ["body.0", "body.1", "head"]),
        ({"skip_conv": [0, 2], "skip_dense": ["hidden"]}, ["stem", "body.1", "hidden"]),
    ],
)
def test_skipped_layers_keep_their_float_weights(rows, settings, in_float):
    simulation, table = quantized(rows, **settings)
    graph = to_onnx(simulation).graph
    floats = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    assert [node.name for node in graph.node if node.name in table and node.input[1] in floats] == in_float
    assert [name for name, row in table.items() if not row["quantized"]] == in_float


def test_a_layer_that_is_not_there_cannot_be_skipped(rows):
    with pytest.raises(Unsupported, match="no dense layer 2 to skip; there are: 0 hidden, 1 head"):
        quantized(rows, skip_dense=[2])


def test_the_table_finds_the_layer_with_an_outlier_and_a_budget_leaves_it_in_float(rows):
    g = Graph()
    x = g.MatMul(g.Flatten(g.input("image", "N", 1, 8, 8)), g.weights(64, 64), name="first")
    spike = np.r_[300.0, np.ones(63)]
    x = g.MatMul(g.Mul(x, spike), g.random.standard_normal((64, 64)) / 8 / spike[:, None], name="second")
    g.output(g.MatMul(x, g.weights(64, 64), name="third"))
    table = quantize(
        Simulation(g.model()), rows, 1, asdict(Quantization().with_options({"budget": "size=60%"})), lambda _: None
    )
    assert table[1]["rel_rms"] > 10 * max(table[0]["rel_rms"], table[2]["rel_rms"])
    assert [row["quantized"] for row in table] == [True, False, True]


def test_the_gym_finds_better_scales(rows):
    reference, settings = ReferenceOutputs(Simulation(network()), rows), {"calibration": "max", "activation_bits": 3}
    plain, searched = (reference.error(quantized(rows, gym=gym, **settings)[0]) for gym in (False, True))
    assert searched < 0.95 * plain


def test_clipping_ignores_an_outlier_and_keeps_a_flat_distribution():
    random = np.random.default_rng(0)
    with_outlier = np.histogram(np.r_[abs(random.standard_normal(200_000)), 100], 2048, (0, 100))[0].astype(float)
    flat = np.histogram(random.random(200_000), 2048, (0, 1))[0].astype(float)
    with_spike = flat + np.eye(2048)[30] * 1e6
    assert percentile_share(with_outlier, 99) * 100 == pytest.approx(2.576, abs=0.06)
    assert least_divergent_share(with_outlier, 128) < 0.2
    assert min(least_divergent_share(one, 128) for one in (flat, with_spike)) > 0.95
