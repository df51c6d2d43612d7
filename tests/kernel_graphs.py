"""Seeded random graphs, each of which reaches one kind of TVM kernel with awkward sizes."""

import numpy as np

from support import Graph

SIZES = [1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 40, 48, 65]


def pick(g, *choices):
    return choices[g.random.integers(len(choices))]


def new_input(g, *shape):
    return g.input(f"x{len(g.inputs)}", *map(int, shape))


def epilogue(g, x):
    return pick(
        g, lambda: x, lambda: g.Relu(x), lambda: g.Gelu(x), lambda: g.Mul(x, g.Sigmoid(x)), lambda: g.Clip(x, 0.0, 0.5)
    )()


def product(g):
    rows, depth, columns = pick(g, *SIZES, 197), pick(g, *SIZES), pick(g, *SIZES, 197)
    left, right = pick(g, ((), ()), ((2,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)))
    other = pick(g, g.weights, lambda *shape: new_input(g, *shape))(*right, depth, columns)
    return epilogue(g, g.Add(g.MatMul(new_input(g, *left, rows, depth), other), g.weights(columns)))


def convolution(g):
    groups = pick(g, 1, 1, 2, 3, 8, 20)
    depth, filters = (
        pick(g, (1, 1), (1, 2), (3, 8), (8, 5), (4, 16)) if groups > 1 else (pick(g, *SIZES), pick(g, *SIZES))
    )
    kernel = [pick(g, 1, 3, 3, 2, 5), pick(g, 1, 3, 3)]
    x = g.Conv(
        new_input(g, pick(g, 1, 2), groups * depth, *g.random.integers(9, 20, 2)),
        g.weights(groups * filters, depth, *kernel),
        g.weights(groups * filters),
        group=groups,
        strides=[pick(g, 1, 1, 2), pick(g, 1, 1, 2, 3)],
        dilations=[pick(g, 1, 1, 2), pick(g, 1, 1, 2)],
        pads=[int(g.random.integers(size // 2 + 1)) for size in kernel * 2],
    )
    x, window = epilogue(g, x), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    return pick(
        g,
        lambda: x,
        lambda: g.MaxPool(x, **window),
        lambda: g.AveragePool(x, **window),
        lambda: g.Mul(x, g.GlobalAveragePool(x)),
        lambda: g.Conv(g.Concat(x, x, axis=1), g.weights(9, 2 * groups * filters, 1, 1)),
    )()


def rows(g):
    length = pick(g, *SIZES[2:], 197)
    x = new_input(g, pick(g, 1, 3), pick(g, *SIZES), length)
    return pick(
        g,
        lambda: g.Softmax(g.Mul(x, 4.0), axis=pick(g, -1, -1, 1)),
        lambda: g.LayerNormalization(x, g.weights(length), g.weights(length)),
        lambda: g.Sub(x, g.ReduceMean(x, [pick(g, -1, 1)])),
        lambda: g.ReduceMax(g.Transpose(x, perm=[2, 0, 1]), [pick(g, 0, 2)]),
    )()


def winograd(g):
    depth, filters = pick(g, 16, 24, 40, 64), pick(g, 16, 17, 48, 72)
    x = new_input(g, pick(g, 1, 1, 3), depth, *g.random.integers(3, 30, 2))
    y = g.Conv(x, g.weights(filters, depth, 3, 3), g.weights(filters), pads=[pick(g, 1, 1, 0, 2) for _ in range(4)])
    y = epilogue(g, y)
    return pick(g, lambda: y, lambda: g.Add(y, g.Conv(y, g.weights(filters, filters, 3, 3), pads=[1] * 4)))()


def other_ranks(g):
    rank, groups = pick(g, 1, 1, 3), pick(g, 1, 1, 2, 12)
    depth, filters = (1, 1) if groups == 12 else (pick(g, 1, 3, 8, 20), pick(g, 1, 5, 16, 24))
    kernel = [pick(g, 1, 2, 3, 5) for _ in range(rank)]
    x = new_input(g, pick(g, 1, 2), groups * depth, *g.random.integers(9, 40 if rank == 1 else 12, rank))
    weights = pick(g, g.weights, g.weights, lambda *shape: new_input(g, *shape))(groups * filters, depth, *kernel)
    strides, pads = [pick(g, 1, 2) for _ in kernel], [int(g.random.integers(size)) for size in kernel * 2]
    return epilogue(g, g.Conv(x, weights, g.weights(groups * filters), group=groups, strides=strides, pads=pads))


def depthwise(g, is_input=False):
    channels, side = pick(g, 2, 7, 16, 24, 40), pick(g, 3, 3, 5, 7, 2)
    x = new_input(g, pick(g, 1, 2), channels, g.random.integers(side * 2, 40), g.random.integers(side * 2, 70))
    # An image that comes straight from an input stays channels-first if it is wide enough.
    x = x if is_input else g.Neg(x)
    window = {"strides": [pick(g, 1, 2), pick(g, 1, 2)], "pads": [int(g.random.integers(side)) for _ in range(4)]}
    weights = g.weights(channels, 1, side, side)
    return pick(
        g,
        lambda: epilogue(g, g.Conv(x, weights, group=channels, dilations=[pick(g, 1, 2)] * 2, **window)),
        lambda: g.MaxPool(x, kernel_shape=[side] * 2, **window),
        lambda: g.AveragePool(x, kernel_shape=[side] * 2, count_include_pad=pick(g, 0, 1), **window),
    )()


def planes(g):
    return depthwise(g, is_input=True)


def upsampling(g):
    rank, depth, filters = pick(g, 1, 2, 2), pick(g, 3, 16, 20), pick(g, 1, 8, 16, 33)
    x = new_input(g, pick(g, 1, 2), depth, *g.random.integers(4, 10, rank))
    kernel, strides = zip(
        *(pick(g, (2, 2), (2, 2), (4, 2), (3, 2), (3, 1), (2, 3), (5, 3)) for _ in range(rank)), strict=True
    )
    y = g.ConvTranspose(
        x,
        g.weights(depth, filters, *kernel),
        g.weights(filters),
        strides=strides,
        pads=[pick(g, 0, int(g.random.integers(size))) for size in kernel * 2],
        output_padding=[pick(g, 0, stride - 1) for stride in strides],
    )
    y = g.Conv(g.Concat(g.Relu(y), y, axis=1), g.weights(8, 2 * filters, *[1] * rank))
    mode = pick(g, {"mode": "linear"}, {}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
    return g.Resize(y, "", [1, 1, 2.0, pick(g, 1, 2, 4)], **mode) if rank == 2 else y


def attention(g):
    batch, heads, queries, keys = pick(g, 1, 2), pick(g, 1, 3, 4), pick(g, *SIZES), pick(g, *SIZES)
    depth, width = pick(g, 4, 16, 26, 32), pick(g, 3, 16, 40, 64)

    def split(length, size, order):
        x = g.MatMul(new_input(g, batch, length, 8), g.weights(8, heads * size))
        return g.Transpose(g.Reshape(x, [batch, length, heads, size]), perm=order)

    scores = g.MatMul(g.Mul(split(queries, depth, [0, 2, 1, 3]), 0.5), split(keys, depth, [0, 2, 3, 1]))
    mask = pick(g, None, (batch, 1, 1, keys), (heads, queries, keys))
    weights = g.Softmax(g.Add(g.Div(scores, 3.0), new_input(g, *mask)) if mask else scores, axis=-1)
    weights = pick(g, lambda: weights, lambda: g.Where(g.IsNaN(weights), 0.0, weights))()
    mixed = g.Transpose(g.MatMul(weights, split(keys, width, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return g.Reshape(mixed, [batch, queries, heads * width])


def rearranged(g):
    """Chains of moves, joins, pointwise operators and reductions, in which any tensor may be used again."""
    shape = [pick(g, 1, 2), pick(g, 4, 6, 16, 24), pick(g, 1, 4, 6, 9), pick(g, 2, 5, 8, 18)]
    known = [(g.Conv(new_input(g, *shape), g.weights(shape[1], shape[1], 1, 1)), shape)]
    for _ in range(g.random.integers(4, 12)):
        x, shape = known[-1] if g.random.random() < 0.8 else pick(g, *known)
        known.append(_changed(g, x, list(shape), [name for name, other in known if other == shape]))
    return g.Concat(*(g.Reshape(x, [-1]) for x, _ in (known[-1], pick(g, *known))), axis=0)


def _changed(g, x, shape, alike):
    axis, order = int(g.random.integers(len(shape))), g.random.permutation(len(shape)).tolist()
    size, other = shape[axis], pick(g, *alike)
    part = pick(g, *(number for number in range(1, size + 1) if size % number == 0))
    taken = pick(g, range(size // 2, size), range(0, size, 2), range(size - 1, -1, -1), range(part))

    def along(*sizes):
        return [*shape[:axis], *sizes, *shape[axis + 1 :]]

    def merged():
        target = [*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :]]
        return g.Reshape(x, target), target

    def normalised():
        centred = g.Sub(x, g.ReduceMean(x, order[:2]))
        return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), order[:2]), 1.0))), shape

    stop = taken.stop if taken.stop >= 0 else -size - 1
    return pick(
        g,
        lambda: (g.Transpose(x, perm=order), [shape[index] for index in order]),
        lambda: (g.Reshape(x, along(part, size // part)), along(part, size // part)) if len(shape) < 6 else merged(),
        merged,
        lambda: (g.Slice(x, [taken.start], [stop], [axis], [taken.step]), along(len(taken))),
        lambda: (g.Concat(other, g.Tanh(x), x, axis=axis), along(3 * size)),
        lambda: (g.Add(x, other), shape),
        lambda: (g.Mul(x, g.Sigmoid(other)), shape),
        lambda: (g.Add(x, g.weights(size, *[1] * (len(shape) - axis - 1))), shape),
        lambda: (g.Softmax(x, axis=axis), shape),
        lambda: (g.ReduceMax(x, [axis]), along(1)),
        lambda: (g.MatMul(x, g.weights(shape[-1], 12)), [*shape[:-1], 12]),
        normalised,
    )()


FAMILIES = (product, convolution, rows, winograd, other_ranks, depthwise, planes, upsampling, attention, rearranged)


def random_graph(seed, each):
    g = Graph(20, seed)
    g.output(*(make(g) for make in FAMILIES for _ in range(each)))
    return g
