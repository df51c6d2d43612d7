import operator
from math import inf, nan

import torch
from torch import device


class Model(torch.nn.Module):
    def forward(self, input0):
        constant0 = self.constant0
        conv2d = torch.conv2d(input0, constant0, None, [1, 1], [1, 1], [1, 1], 1);  input0 = constant0 = None
        relu_ = torch.relu_(conv2d);  conv2d = None
        mean = torch.mean(relu_, [2, 3], True)
        reshape = mean.reshape((1, 8));  mean = None
        constant1 = self.constant1
        linear = torch._C._nn.linear(reshape, constant1, None);  reshape = constant1 = None
        return [linear, relu_]
