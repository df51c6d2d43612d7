"""Common architectures with random weights. Each factory returns a module and its example input."""

import torch
import torchvision
from torch import nn


def _with_statistics(model, example):
    """Lets the batch norms see data, since activations otherwise fade away in a deep network."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(2, *example.shape[1:]))
    return model.eval(), example


def _image(side=224):
    return torch.zeros(1, 3, side, side)


def swin():
    return torchvision.models.swin_t(), _image()


def convnext():
    return torchvision.models.convnext_tiny(layer_scale=0.5), _image()


def efficientnet():
    return _with_statistics(torchvision.models.efficientnet_b0(), _image())


def mobilenet():
    return _with_statistics(torchvision.models.mobilenet_v3_large(), _image())


def shufflenet():
    return _with_statistics(torchvision.models.shufflenet_v2_x1_0(), _image())


def regnet():
    return _with_statistics(torchvision.models.regnet_y_800mf(), _image())


def densenet():
    return _with_statistics(torchvision.models.densenet121(), _image())


def inception():
    model = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
    return _with_statistics(model, _image(299))


def vit():
    model = torchvision.models.VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
    # Its head starts at zero, which would hide any fault before it.
    model.heads.head.reset_parameters()
    return model, _image()


def quartznet():
    """A speech model of wide depthwise convolutions over time."""
    layers = [nn.Conv1d(64, 256, 33, 2, 16), nn.ReLU()]
    for taps in (33, 39, 51, 63, 75) * 3:
        depthwise = nn.Conv1d(256, 256, taps, padding=taps // 2, groups=256, bias=False)
        layers += [depthwise, nn.Conv1d(256, 256, 1, bias=False), nn.BatchNorm1d(256), nn.ReLU()]
    return _with_statistics(nn.Sequential(*layers, nn.Conv1d(256, 29, 1)), torch.zeros(1, 64, 800))


def resnet18_float16():
    model, image = _with_statistics(torchvision.models.resnet18(), _image())
    return model.half(), image.half()


def _conv(inputs, outputs, kernel=1, stride=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _two_convs(inputs, outputs, activation=nn.SiLU):
    return nn.Sequential(_conv(inputs, outputs, 3, 1, activation), _conv(outputs, outputs, 3, 1, activation))


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        pairs = [*zip(widths[:0:-1], widths[-2::-1], strict=True)]
        self.down = nn.ModuleList(_two_convs(a, b, nn.ReLU) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in pairs)
        self.merge = nn.ModuleList(_two_convs(wide, narrow, nn.ReLU) for wide, narrow in pairs)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image):
        skips = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else image))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def unet():
    return _with_statistics(UNet(), _image(128))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 64), nn.Linear(256, 9)
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def bilstm():
    return Tagger(), torch.zeros(1, 32, dtype=torch.int64)


class SplitBlock(nn.Module):
    """Splits its channels, deepens one half, and joins every stage."""

    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * outputs // 2, outputs)
        self.stages = nn.ModuleList(_two_convs(outputs // 2, outputs // 2) for _ in range(depth))

    def forward(self, x):
        parts = [*self.first(x).chunk(2, 1)]
        for stage in self.stages:
            parts.append(parts[-1] + stage(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Has the layout of YOLOv8n: three scales, and box sides that are the means of distributions over 16 bins."""

    def __init__(self, classes=80):
        super().__init__()

        def stage(inputs, outputs, depth):
            return nn.Sequential(_conv(inputs, outputs, 3, 2), SplitBlock(outputs, outputs, depth))

        def branch(inputs, outputs):
            return nn.Sequential(_two_convs(inputs, outputs), nn.Conv2d(outputs, outputs, 1))

        self.fine = nn.Sequential(_conv(3, 16, 3, 2), stage(16, 32, 1), stage(32, 64, 2))
        self.middle, self.coarse = stage(64, 128, 2), nn.Sequential(stage(128, 256, 1), PoolingPyramid(256))
        self.neck = nn.ModuleList(SplitBlock(*sizes) for sizes in ((384, 128), (192, 64), (192, 128), (384, 256)))
        self.shrink = nn.ModuleList(_conv(width, width, 3, 2) for width in (64, 128))
        self.boxes = nn.ModuleList(branch(width, 64) for width in (64, 128, 256))
        self.scores = nn.ModuleList(branch(width, classes) for width in (64, 128, 256))

    def _features(self, image):
        fine = self.fine(image)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.neck[0](torch.cat([nn.functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.neck[1](torch.cat([nn.functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.neck[2](torch.cat([self.shrink[0](fine), middle], 1))
        return fine, middle, self.neck[3](torch.cat([self.shrink[1](middle), coarse], 1))

    def forward(self, image):
        boxes, scores = [], []
        for x, box, score, stride in zip(self._features(image), self.boxes, self.scores, (8, 16, 32), strict=True):
            rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
            centres = torch.stack([columns, rows]).flatten(1) + 0.5
            sides = (box(x).flatten(2).unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
            boxes.append(torch.cat([centres - sides[:, :2], centres + sides[:, 2:]], 1) * stride)
            scores.append(score(x).flatten(2).sigmoid())
        return {"boxes": torch.cat(boxes, 2), "scores": torch.cat(scores, 2)}


class DetectorWithNms(Detector):
    def forward(self, image):
        found = super().forward(image)
        boxes, (scores, classes) = found["boxes"][0].T, found["scores"][0].max(0)
        kept = torchvision.ops.nms(boxes, scores, 0.45)
        return {"boxes": boxes[kept], "scores": scores[kept], "classes": classes[kept]}


def yolo():
    return _with_statistics(Detector(), _image(320))


def yolo_with_nms():
    return _with_statistics(DetectorWithNms(), _image(320))
