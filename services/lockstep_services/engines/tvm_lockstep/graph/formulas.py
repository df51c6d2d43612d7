"""Lists the pointwise operators and reductions of a region as steps, which a kernel evaluates for each element."""

from collections.abc import Callable
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.fusion import Region
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.sizes import Size
from lockstep_services.engines.tvm_lockstep.graph.views import View


@dataclass(frozen=True)
class Step:
    op: str
    # These are the numbers of earlier steps.
    operands: tuple[int, ...] = ()
    # A `load` has a view in the region's shape, and a `number` has its value.
    value: View | float | Size | None = None


# The last step gives the result.
Formula = tuple[Step, ...]


def loads(formula: Formula) -> list[View]:
    return [step.value for step in formula if isinstance(step.value, View)]


def formula_of(region: Region, view_of: Callable[[Node], View]) -> Formula:
    steps: list[Step] = []
    numbers: dict[Node, int] = {}

    def add(op: str, *operands: int, value: View | float | Size | None = None) -> int:
        steps.append(Step(op, operands, value))
        return len(steps) - 1

    def operand(node: Node) -> int:
        if node not in numbers and node.op == "constant" and node.size == 1:
            numbers[node] = add("number", value=float(node.attribute.item()))
        elif node not in numbers and node.op == "size":
            numbers[node] = add("number", value=node.attribute)
        elif node not in numbers:
            numbers[node] = add("load", value=view_of(node).broadcast(region.shape))
        return numbers[node]

    def softmax(scores: int) -> int:
        # A later pass over the row reads a kept value back, where it would otherwise compute it again.
        scores = add("keep", scores) if steps[scores].operands else scores
        powers = add("keep", add("small_exp", add("subtract", scores, add("reduce_peak", scores))))
        return add("multiply", powers, add("divide", add("number", value=1.0), add("reduce_sum", powers)))

    for node in region.nodes:
        if node is region.anchor:
            numbers[node] = add("anchor")
        elif node.op == "softmax":
            numbers[node] = softmax(operand(node.inputs[0]))
        else:
            numbers[node] = add(node.op, *map(operand, node.inputs))
    return tuple(steps)
