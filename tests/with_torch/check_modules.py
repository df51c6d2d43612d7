"""PyTorch's modules and tensors in memory. test_torch_wrapper.py runs this file where PyTorch is."""

import pytest
import torch

import lockstep

QUICK = {"iterations": 1, "launcher": "local"}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())

    def forward(self, x, shift):
        return self.layers(x) + shift


def test_a_module_runs_as_it_is_deployed_and_keeps_its_mode():
    """One tensor is the example for both inputs, which must not become one."""
    net, inputs = Net(), {"x": torch.randn(2, 8, requires_grad=True), "shift": torch.randn(2, 8)}
    expected = net.eval()(**inputs)
    net.train().layers[1].eval()
    example = (zeros := torch.zeros(2, 8), zeros)
    options = {"example_inputs": example, "inputs": (*inputs.values(),), "expected": expected}
    report = lockstep.run(net, ["pytorch", "onnxruntime"], **options, **QUICK)
    lockstep.assert_agree(report)
    assert report.cases[0].name == "Net"
    assert [layer.training for layer in net.layers] == [True, False, True]


@pytest.mark.parametrize(
    ("example", "message"), [(None, "needs example_inputs"), ((torch.zeros(2, 5), torch.zeros(2, 8)), "cannot export")]
)
def test_a_module_without_a_fitting_example_is_a_usage_error(example, message):
    with pytest.raises(lockstep.UsageError, match=message):
        lockstep.run(Net(), example_inputs=example, **QUICK)
