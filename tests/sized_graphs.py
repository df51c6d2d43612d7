"""Seeded random graphs with the symbolic sizes `batch` and `n`, each of which reaches one kind of kernel."""

import numpy as np

from generated import SIZES, epilogue, new_input, pick

LAST = np.iinfo(np.int64).max


def size_of(g, x, axis):
    return g.Gather(g.Shape(x), np.int64(axis))


def shape_from(g, *sizes):
    return g.Concat(*(g.Unsqueeze(one, [0]) if isinstance(one, str) else [one] for one in sizes), axis=0)


def product(g):
    depth, columns = pick(g, *SIZES), pick(g, *SIZES, 197)
    x = new_input(g, "batch", "n", depth)
    return pick(
        g,
        lambda: epilogue(g, g.Add(g.MatMul(x, g.weights(depth, columns)), g.weights(columns))),
        lambda: g.MatMul(g.Transpose(x, perm=[0, 2, 1]), new_input(g, "batch", "n", columns)),
        lambda: g.MatMul(g.weights(columns, depth), g.Transpose(x, perm=[0, 2, 1])),
        lambda: g.Relu(g.MatMul(x, g.Transpose(g.Neg(x), perm=[0, 2, 1]))),
    )()


def attention(g):
    heads, depth, x = pick(g, 1, 3, 4), pick(g, 4, 16, 26, 32), new_input(g, "batch", "n", 8)
    batch, n = size_of(g, x, 0), size_of(g, x, 1)

    def split(order):
        shape = pick(
            g, [0, 0, heads, depth], shape_from(g, batch, n, -1, depth), shape_from(g, batch, -1, heads, depth)
        )
        return g.Transpose(g.Reshape(g.MatMul(x, g.weights(8, heads * depth)), shape), perm=order)

    places = g.Range(np.int64(0), n, np.int64(1))
    mask = pick(
        g,
        lambda: new_input(g, "batch", 1, 1, "n"),
        lambda: g.Where(g.Less(g.Unsqueeze(places, [1]), places), -1e9, 0.0),
        lambda: g.Trilu(g.Expand(-1e9, shape_from(g, n, n)), np.int64(1)),
        lambda: g.Slice(g.weights(heads, 99, 99), [0, 0], shape_from(g, n, n), [1, 2]),
    )()
    weights = g.Softmax(g.Add(g.MatMul(split([0, 2, 1, 3]), split([0, 2, 3, 1])), mask))
    mixed = g.Transpose(g.MatMul(weights, split([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return g.Reshape(mixed, shape_from(g, batch, n, heads * depth))


def rows(g):
    width = pick(g, *SIZES[2:])
    x = new_input(g, "batch", "n", width)
    x, axis = (
        pick(g, lambda: x, lambda: g.Transpose(x, perm=[0, 2, 1]), lambda: g.Tile(x, [1, 9, 1]))(),
        pick(g, 0, 1, 2),
    )
    return pick(
        g,
        lambda: g.Softmax(g.Mul(x, 4.0), axis=axis),
        lambda: g.LogSoftmax(x, axis=axis),
        # Subtracting the mean would leave nothing but rounding where one row is tiled.
        lambda: g.Add(x, g.ReduceMean(x, pick(g, [axis], [1, 2]))),
        lambda: g.ReduceMax(x, [axis], keepdims=0),
        lambda: g.Div(g.ReduceSum(x, [axis]), g.Cast(size_of(g, x, axis), to=1)),
    )()


def over_time(g):
    groups, channels, taps = pick(g, 1, 1, 2, 24), 24, pick(g, 1, 3, 4, 9)
    x, stride = new_input(g, "batch", channels, "n"), pick(g, 1, 2, 3)
    x = g.Conv(x, g.weights(channels, channels // groups, taps), group=groups, strides=[stride], pads=[taps // 2] * 2)
    x, window = epilogue(g, x), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}
    return pick(
        g,
        lambda: g.Conv(x, g.weights(7, channels, 3), strides=[2], pads=[1, 1]),
        lambda: g.MaxPool(x, **window),
        lambda: g.AveragePool(x, count_include_pad=1, **window),
        lambda: g.GlobalAveragePool(x),
    )()


def images(g):
    channels = pick(g, 3, 16, 24)
    x = new_input(g, "batch", channels, *pick(g, (9, 14), ("n", 10), (6, "n"), ("n", "n")))
    x = g.Relu(g.Conv(x, g.weights(32, channels, 3, 3), g.weights(32), pads=[1] * 4))
    x = g.Concat(x, g.Conv(x, g.weights(32, 1, 3, 3), group=32, pads=[1] * 4), axis=1)
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return pick(g, lambda: x, lambda: g.Gemm(g.Flatten(g.GlobalAveragePool(x)), g.weights(64, 10)))()


def moves(g):
    x = g.Tanh(new_input(g, "batch", "n", width := pick(g, 1, 6, 16)))
    first = g.Expand(g.weights(1, 1, width), shape_from(g, size_of(g, x, 0), 1, 1))
    x = g.Concat(*pick(g, (first, x), (x, first), (x, x)), axis=1)
    return pick(
        g,
        lambda: g.Gather(x, np.int64(pick(g, 0, -1)), axis=1),
        lambda: g.Sub(g.Slice(x, [1], [LAST], [1]), g.Slice(x, [0], [-1], [1])),
        lambda: g.Slice(x, [-1], [-LAST], [1], [pick(g, -1, -2)]),
        lambda: g.Slice(x, [pick(g, 0, 1)], [LAST], [1], [2]),
        lambda: g.Reshape(g.Transpose(x, perm=[2, 1, 0]), [-1]),
        lambda: g.Add(x, g.ConstantOfShape(g.Shape(x))),
    )()


def embedding(g):
    ids = g.Mod(g.Abs(new_input(g, "batch", "n", dtype="int64")), np.int64(50))
    places = g.Slice(np.arange(99)[None], [0], shape_from(g, size_of(g, ids, 1)), [1])
    return g.Add(g.Gather(g.weights(50, 20), ids), g.Gather(g.weights(99, 20), places))


def recurrent(g):
    (kind, gates), hidden, count = pick(g, ("LSTM", 4), ("GRU", 3)), pick(g, 6, 50), pick(g, 1, 2)
    weights = (g.weights(count, gates * hidden, size) for size in (5, hidden))
    direction = "bidirectional" if count == 2 else "forward"
    x = g.Transpose(new_input(g, "batch", "n", 5), perm=[1, 0, 2])
    steps, last = getattr(g, kind)(x, *weights, hidden_size=hidden, direction=direction, outputs=2)
    return g.Add(steps, last)


FAMILIES = (product, attention, rows, over_time, images, moves, embedding, recurrent)


def sized_graph(g, each=1, families=FAMILIES):
    g.output(*(make(g) for make in families for _ in range(each)))
    return g
