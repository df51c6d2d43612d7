"""Rules for convolutions, pooling and the other operators on images."""

from collections.abc import Sequence

import numpy as np

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.rules.shapes import divisor

IMAGES = (3, 4, 4, 4, 4, 5)


def window(node: Draft, *, names_kernel: bool) -> Sequence[int]:
    """Draws the kernel, the strides, the dilations and the padding, and returns the kernel."""
    image = node.shape[2:]
    sides = [node.pick(1, 2, 3, 3, 3, 5) for _ in image]
    kernel = [min(side if node.chance(0.3) else sides[0], size + 1) for side, size in zip(sides, image, strict=True)]
    kernel = node.set("kernel_shape", kernel) if names_kernel else node.maybe("kernel_shape", kernel, kernel)
    if node.chance(0.4):
        node.set("strides", [node.pick(1, 2, 2, 3) for _ in image])
    node.maybe("dilations", [node.pick(1, 2, 2) for _ in image], share=0.3)
    if not node.maybe("auto_pad", node.pick("SAME_UPPER", "SAME_LOWER", "VALID"), share=0.25) and node.chance(0.7):
        node.set("pads", node.pick([size // 2 for size in kernel] * 2, [node.integer(0, x - 1) for x in [*kernel] * 2]))
    return list(kernel)


def filters(node: Draft) -> list[int]:
    """Draws a convolution's attributes, and returns the shape of its weights."""
    channels = node.shape[1]
    groups = node.pick(1, 1, channels, divisor(node, channels)) or 1
    if node.given("is_depthwise"):
        groups = channels or 1
    groups = node.set("group", groups) if groups > 1 else node.get("group")
    each = node.graph.width() if groups == 1 else node.pick(1, 1, 2, 4 if groups < channels else 1)
    return [groups * each, channels // groups, *window(node, names_kernel=False)]


@rule("Conv", *IMAGES, is_image=True)
def _convolution(node: Draft) -> None:
    node.operand("W", shape := filters(node), is_weight=True)
    if node.chance(0.6):
        node.operand("B", shape[:1], is_weight=True)


@rule("ConvTranspose", *IMAGES, is_image=True)
def _transposed(node: Draft) -> None:
    count, depth, *kernel = filters(node)
    groups = node.get("group")
    node.operand("W", [depth * groups, count // groups, *kernel], is_weight=True)
    node.maybe("output_padding", [node.integer(0, stride - 1) for stride in node.get("strides", [1] * len(kernel))])
    if node.chance(0.6):
        node.operand("B", [count], is_weight=True)


@rule("DeformConv", has_operand=False)
def _deformable(node: Draft) -> None:
    node.operand("X", [1, node.pick(1, 2), node.integer(2, 3), node.integer(2, 3)], "plain")
    kernel, pad = [node.integer(1, min(size, 2)) for size in node.shape[2:]], node.pick(0, 1)
    image = [size + 2 * pad - side + 1 for size, side in zip(node.shape[2:], kernel, strict=True)]
    node.set("pads", [pad] * 4)
    node.operand("W", [2, node.shape[1], *kernel], is_weight=True)
    node.operand("offset", [node.shape[0], 2 * kernel[0] * kernel[1], *image], "plain")
    if node.chance(0.5):
        node.operand("B", [2], is_weight=True)
        node.operand("mask", [node.shape[0], kernel[0] * kernel[1], *image], "fractions")


@rule("AveragePool LpPool MaxPool", *IMAGES, is_image=True)
def _pool(node: Draft) -> None:
    window(node, names_kernel=True)
    node.maybe("p", node.pick(1, 3))


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool", *IMAGES, is_image=True)
def _global_pool(node: Draft) -> None:
    node.maybe("p", node.pick(1, 3))


@rule("MaxUnpool", 3, 4, 4)
def _unpool(node: Draft) -> None:
    node.set("kernel_shape", node.set("strides", [2] * (node.rank - 2)))
    shape = [*node.shape[:2], *(2 * size for size in node.shape[2:])]
    corners = np.arange(np.prod(shape)).reshape(shape)[
        tuple(slice(None, None, 1 + (axis > 1)) for axis in range(node.rank))
    ]
    node.set("I", corners + node.random.integers(0, 2, node.shape), fed_share=0.5)


@rule("Col2Im", has_operand=False)
def _columns_to_image(node: Draft) -> None:
    block, counts = (np.array([node.integer(1, 3), node.integer(1, 3)]) for _ in range(2))
    strides, dilations = (node.maybe(name, np.array([node.pick(1, 2), 2]), 1) for name in ("strides", "dilations"))
    node.set("image_shape", (counts - 1) * strides + (block - 1) * dilations + 1)
    node.set("block_shape", block)
    node.operand("input", [node.pick(1, 2), node.pick(1, 2) * block.prod(), counts.prod()], "plain")


@rule("Resize Upsample", *IMAGES, is_image=True)
def _resize(node: Draft) -> None:
    if node.graph.opset < 11:
        # These opsets leave open where a result's pixels lie, so only nearest by whole factors has one meaning.
        node.set("scales", [1, 1, *(node.pick(1, 2, 4) for _ in node.shape[2:])])
        return
    mode = node.maybe("mode", node.pick("linear", "linear", "cubic" if node.rank == 4 else "linear"), "nearest")
    transforms = (
        "asymmetric",
        "align_corners",
        "pytorch_half_pixel",
        *["half_pixel_symmetric"] * (node.graph.opset >= 19),
    )
    node.maybe("coordinate_transformation_mode", node.pick(*transforms))
    if mode == "nearest":
        node.set("antialias", 0)
        node.maybe("nearest_mode", node.pick("round_prefer_ceil", "floor", "ceil"))
    axes = node.maybe("axes", [node.signed(axis, node.rank) for axis in range(2, node.rank)], range(node.rank), 0.2)
    scales = [1 if axis in (0, 1) else node.pick(1, 2, 2, 3, 0.5, 1.5, 2.5, 0.6, 1.3) for axis in axes]
    if node.graph.opset < 13:
        node.bind("roi", "float32")
        node.set("roi", [])
    if node.given("scales") is not None or (node.chance(0.6) and node.given("sizes") is None):
        node.set("scales", scales)
        return
    if node.graph.opset < 13:
        node.set("scales", [])
    node.set("sizes", [max(round(node.shape[axis] * scale), 1) for axis, scale in zip(axes, scales, strict=True)])


@rule("GridSample", 4, is_image=True)
def _grid_sample(node: Draft) -> None:
    node.bind("grid", node.x.dtype.name)
    node.set("grid", node.random.uniform(-1.3, 1.3, (node.shape[0], node.integer(1, 3), node.integer(1, 3), 2)), 0.8)
    node.maybe("mode", node.pick("nearest", "cubic" if node.graph.opset >= 20 else "bicubic"))
    node.maybe("padding_mode", node.pick("border", "reflection"))


@rule("AffineGrid", has_operand=False)
def _affine_grid(node: Draft) -> None:
    rank, batch = node.pick(2, 2, 3), node.pick(1, 2)
    node.operand("theta", [batch, rank, rank + 1], "plain")
    node.set("size", [batch, 1, *(node.integer(2, 5) for _ in range(rank))])


@rule("RoiAlign", 4, is_image=True)
def _roi_align(node: Draft) -> None:
    count, sides = node.integer(1, 2), np.array(node.shape[:1:-1])
    corners = [node.random.uniform(low, low + 0.4, (count, 2)) * sides for low in (0, 0.5)]
    node.set("rois", np.concatenate(corners, -1), fed_share=0.8)
    node.set("batch_indices", node.random.integers(0, node.shape[0], count), fed_share=0.5)
    for name in ("output_height", "output_width", "sampling_ratio"):
        node.maybe(name, node.integer(1, 3))
    node.maybe("coordinate_transformation_mode", node.pick("half_pixel", "output_half_pixel"))
