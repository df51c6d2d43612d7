"""PyTorch's optimisations, each applied whether or not it is faster here."""

import pytest
import torch
from torch import nn

from lockstep_services.engines.pytorch import optimising, selection


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(4, 16, 3, 2, 1, groups=2), nn.BatchNorm2d(16)
        self.shared, self.beside = nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)
        self.head, self.tied = nn.Linear(16, 7), nn.Linear(7, 7)
        self.transposed = nn.Parameter(torch.randn(7, 7))

    def forward(self, image):
        x = self.shared(self.norm(self.first(image)).relu())
        x = self.head((self.beside(x) + x).mean((2, 3)))
        x = torch.addmm(self.tied.bias, self.tied(x) + self.tied.weight[0], self.transposed)
        # Only a larger batch takes the path that reads packed weights in another way.
        return x if len(x) < 3 else x + self.head.weight.sum(1) + self.transposed[1] + self.shared.weight[3, 1, 0, 0]


@pytest.fixture
def net():
    torch.manual_seed(0)
    with torch.no_grad():
        model = Net()
        model(torch.randn(4, 4, 9, 9) + 1)
        yield model.eval()


@pytest.mark.parametrize(
    ("step", "swaps"), [("freezing", 3), ("packed-linear", 2), ("packed-conv", 2), ("channels-last", 2)]
)
def test_a_step_computes_the_same_on_any_shape_and_can_be_undone(net, step, swaps):
    images = [torch.randn(2, 4, 9, 9), torch.randn(5, 4, 6, 12)]
    images[1][0, 0, 0, 0] = torch.nan
    wanted = [net(one) for one in images]
    optimising.exchange(found := optimising.STEPS[step](net, images[:1]))
    assert len(found) == swaps
    torch.testing.assert_close([net(one) for one in images], wanted, equal_nan=True)
    optimising.exchange(found)
    assert torch.equal(net(images[0]), wanted[0])


def test_a_script_is_frozen_and_packed(net):
    model, image = nn.Module(), torch.randn(2, 4, 9, 9)
    model.inner = torch.jit.trace(net, image)
    optimising.exchange(optimising.STEPS["freezing"](model, [image]))
    frozen = str(model.inner.graph)
    optimising.exchange(swaps := optimising.STEPS["packed-script"](model, [image]))
    torch.testing.assert_close(model.inner(image), net(image))
    assert str(model.inner.graph) != frozen
    optimising.exchange(swaps)
    assert str(model.inner.graph) == frozen


def test_only_what_is_faster_and_right_is_kept(net, monkeypatch):
    def with_bias(shift):
        return lambda model, _: [optimising.Swap(model.head._parameters, "bias", model.head.bias + shift)]

    ratios = iter([0.5, 1.0])
    monkeypatch.setattr(selection, "_time_ratio", lambda *_: next(ratios))
    monkeypatch.setattr(optimising, "STEPS", {"wrong": with_bias(9), "faster": with_bias(0), "no faster": with_bias(0)})
    image = torch.randn(2, 4, 9, 9)
    wanted = net(image)
    chosen = selection._select(net, [[image]])
    assert (chosen.steps, chosen.fallbacks) == (["faster"], ["wrong"])
    assert torch.equal(net(image), wanted)


def test_float16_layers_are_packed_and_still_give_float16(net):
    image = torch.randn(4, 4, 9, 9).half()
    wanted = net.half()(image)
    optimising.exchange(swaps := optimising.STEPS["packed-float16"](net, [image[:2]]))
    assert len(swaps) == 4
    torch.testing.assert_close(net(image), wanted, atol=2e-2, rtol=2e-3)
