"""Turns a graph into the calls that compute it, in order: Lockstep's kernels, and the operators left to TVM."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula, Step, formula_of
from lockstep_services.engines.tvm_lockstep.graph.fusion import Region, fuse
from lockstep_services.engines.tvm_lockstep.graph.nodes import JOINS, MOVES, Node, moved, users_of
from lockstep_services.engines.tvm_lockstep.graph.placement import Placement, borders, fresh, parts
from lockstep_services.engines.tvm_lockstep.graph.sizes import Size, usual
from lockstep_services.engines.tvm_lockstep.graph.views import Storage, View
from lockstep_services.engines.tvm_lockstep.kernels.attention import Attention
from lockstep_services.engines.tvm_lockstep.kernels.code import Kernel
from lockstep_services.engines.tvm_lockstep.kernels.copies import Fill, Lookup, Transpose
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.products import Product
from lockstep_services.engines.tvm_lockstep.kernels.rows import Rows
from lockstep_services.engines.tvm_lockstep.kernels.sliding import SlidingWindows
from lockstep_services.engines.tvm_lockstep.kernels.sliding_planes import SlidingPlanes
from lockstep_services.engines.tvm_lockstep.kernels.winograd import Winograd

# A smaller operand is read across its layout, since a copy would cost more.
_SMALLEST_TRANSPOSED = 1024
_MOST_NAMED_OPERATORS = 5
_PREFIXES = {"float32": "", "uint8": "int8_", "int16": "int8_", "uint16": "bfloat_"}


def with_views(value: Any, change: Callable[[View], View]) -> Any:
    """Returns a kernel, or a part of one, in which each view is changed."""
    if isinstance(value, View):
        return change(value)
    if isinstance(value, tuple):
        return tuple(with_views(item, change) for item in value)
    if isinstance(value, Size) or not dataclasses.is_dataclass(value):
        return value
    kind: Any = type(value)
    return kind(*(with_views(getattr(value, field.name), change) for field in dataclasses.fields(value)))


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Kernel
    written: Storage
    nodes: list[Node]

    @functools.cached_property
    def operands(self) -> list[View]:
        """Returns all of the kernel's views, with those that it writes."""
        found: list[View] = []
        with_views(self.kernel, lambda view: found.append(view) or view)  # type: ignore[func-returns-value]
        return found

    @property
    def read(self) -> list[Storage]:
        """Includes the storage that it writes, if it reads one part of a concatenation and writes another."""
        storages = [view.storage for view in self.operands]
        storages.remove(self.written)
        return [] if isinstance(self.kernel, Fill) else storages


@dataclass(frozen=True)
class Handover:
    """Leaves an opaque node to TVM. Each operand that is a tensor of known shape is a whole storage."""

    node: Node
    operands: list[View]
    written: Storage


class _Planner:
    def __init__(self, output: Node, cpu: Cpu) -> None:
        users = users_of([output])
        self._cpu, self._placement, self._views = cpu, Placement(users), dict[Node, View]()
        self._copies: dict[Node, View] = {}
        self.calls: list[Launch | Handover] = []
        regions = fuse(users)
        for node in users:
            if node in regions:
                self._views[node] = self._placement.result(node)
                self._compute(regions[node], self._views[node])
            elif node.op in MOVES:
                self._views[node] = moved(node, self._view(node.inputs[0])) or self._reshaped_copy(node)
            elif node.op in JOINS:
                self._views[node] = self._join(node)
            elif node.op == "opaque":
                self._views[node] = View.row_major(Storage(node.shape, node.dtype))
                self.calls.append(Handover(node, [*map(self._whole, node.inputs)], self._views[node].storage))

    def _view(self, node: Node) -> View:
        if node.op == "constant" and node not in self._views:
            self._views[node] = View.of(node.attribute)
        return self._views[node]

    def _copy(self, node: Node, result: View) -> View:
        source, order = self._view(node), result.order
        load = Step("load", value=source.permuted(order))
        kernel = Transpose.of(source, result) or Rows((load,), result.permuted(order).shape, (), result.permuted(order))
        self.calls.append(
            Launch("transpose" if isinstance(kernel, Transpose) else "copy", kernel, result.storage, [node])
        )
        return result

    def _row_major(self, node: Node) -> View:
        if node not in self._copies:
            self._copies[node] = self._copy(node, fresh(node))
        return self._copies[node]

    def _whole(self, node: Node) -> View:
        if node.op == "constant":
            return View.row_major(Storage(node.shape, node.dtype, node.attribute))
        return self._views[node] if node.op == "opaque" or self._views[node].is_whole else self._row_major(node)

    def _along_rows(self, node: Node) -> View:
        view = self._view(node)
        is_across = usual(node.size) >= _SMALLEST_TRANSPOSED and Transpose.of(view, fresh(node))
        return self._row_major(node) if is_across and view.step(range(len(view.shape))) else view

    def _reshaped_copy(self, node: Node) -> View:
        view = self._copy(node.inputs[0], self._placement.copy_for(node)).reshaped(node.shape)
        assert view, "the copy is laid out for this reshape"
        return view

    def _join(self, node: Node) -> View:
        whole = self._placement.joined(node)
        for part, place in zip(node.inputs, parts(node, whole), strict=True):
            if not self._view(part).coincides(place):
                self._copy(part, place)
        if node.op == "pad":
            self.calls.append(
                Launch("pad", Fill(tuple(borders(node, whole)), node.attribute[1]), whole.storage, [node])
            )
        return whole

    def _compute(self, region: Region, result: View) -> None:
        if [node.op for node in region.nodes] == ["copy"]:
            self._copy(region.nodes[0].inputs[0], result)
            return
        formula = formula_of(region, self._along_rows)
        names = [node.op for node in region.nodes if node is not region.anchor]
        if region.anchor:
            kind, kernel = self._anchored(region, region.anchor, Epilogue(formula, result))
            names.insert(0, kind)
        else:
            kernel = Rows(formula, region.shape, region.reduced or (), result)
        name = "_".join([*dict.fromkeys(names)][:_MOST_NAMED_OPERATORS])
        nodes = region.nodes + (region.scores.nodes if region.scores else [])
        self.calls.append(Launch(name, kernel, result.storage, nodes))

    def _anchored(self, region: Region, anchor: Node, epilogue: Epilogue) -> tuple[str, Kernel]:
        if region.scores and region.scores.anchor:
            weights: Formula = formula_of(region.scores, self._along_rows)
            queries, keys, values = map(self._view, (*region.scores.anchor.inputs, anchor.inputs[1]))
            queries, keys, values = (x.broadcast((*anchor.shape[:-2], *x.shape[-2:])) for x in (queries, keys, values))
            return "attention", Attention(queries, keys, values, weights, epilogue)
        what, operands = anchor.attribute, [*map(self._view, anchor.inputs)]
        if anchor.op == "winograd":
            return "conv_winograd", Winograd.of(what[0], what[1], operands[0], operands[1], epilogue, self._cpu)
        if anchor.op == "lookup":
            return "lookup", Lookup(operands[0], operands[1], epilogue)
        prefix = _PREFIXES[anchor.inputs[0].dtype]
        if anchor.op == "product":
            return prefix + what.kind, Product.of(what, operands, epilogue, self._cpu)
        kind = "depthwise" if operands[1:] else f"{what.kind}_pool"
        kernel = SlidingPlanes if what.is_channels_first else SlidingWindows
        return prefix + kind, kernel(what, operands[0], next(iter(operands[1:]), None), epilogue)


def plan(output: Node, cpu: Cpu) -> list[Launch | Handover]:
    return _Planner(output, cpu).calls
