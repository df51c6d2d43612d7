"""Finds the inputs whose every value picks a row of a table, as token ids do."""

from collections.abc import Iterator

from lockstep._onnx.graph import Graph, attribute

# These pass each value on as it is. After any other operator, a value outside the table might be harmless.
_PASSING = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def _table_sizes(graph: Graph, tensor: str) -> Iterator[int]:
    for node in graph.readers[tensor]:
        if node.op_type in _PASSING and node.input[0] == tensor:
            yield from _table_sizes(graph, node.output[0])
        elif node.op_type in ("Gather", "GatherElements") and node.input[1] == tensor:
            dims, axis = graph.dimensions(node.input[0]), attribute(node, "axis", 0)
            if -len(dims) <= axis < len(dims) and isinstance(size := dims[axis], int):
                yield size


def table_size(graph: Graph, name: str) -> int | None:
    """Returns the size of the smallest table that an input looks up, or None if it looks up none of a known size."""
    return min(_table_sizes(graph.inlined, name), default=None)
