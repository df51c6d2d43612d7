"""Schedules a function around its matrix product or convolution. Each sum keeps the order that TVM gave it."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from lockstep_services.engines.tvm.cpu import CACHE_BYTES, Cpu, largest_divisor
from lockstep_services.engines.tvm.schedules.loops import (
    REDUCTION,
    SPATIAL,
    Block,
    Loop,
    Scheduler,
    plain_schedule,
)

# TVM's SplitLayoutRewritePreproc moves a block with this mark out of the function, so that it runs only once.
_PACKS_WEIGHTS = "meta_schedule.layout_rewrite_preproc"
# Fewer sums than this in flight leave the multiply-add units waiting.
_FEWEST_ACCUMULATORS = 8
_MOST_ROWS = 8
_MOST_VECTORS = 8
_MOST_UNROLLED_TAPS = 49
# A right operand that is computed is packed if each of its elements is used this often.
_REUSE_WORTH_PACKING = 32


def _buffer(access: Any) -> Any:
    """Returns the buffer of a region or a load, and None for anything else. TVM 0.27 renamed the field."""
    return getattr(access, "source", getattr(access, "buffer", None))


def _parts(expr: Any) -> list[Any]:
    operands = [getattr(expr, name) for name in "ab" if hasattr(expr, name)]
    return [expr, *(part for operand in operands for part in _parts(operand))]


def _uses(index: Any, variable: Any) -> bool:
    return any(variable.same_as(part) for part in _parts(index))


@dataclass(frozen=True)
class _Product:
    """Describes a block that sums products of a left and a right operand. Axes are positions among its loops."""

    block: Block
    sizes: list[int]
    spatial: int
    # Only the left operand varies along this axis.
    row: int | None
    # Only the right operand varies along this axis, within a group of this many. A depthwise convolution has none.
    column: int | None
    group: int
    # This is the place of the column among the right operand's indices.
    column_index: int


def _product(scheduler: Scheduler, block: Block) -> _Product | None:
    statement, kinds = scheduler.schedule.get(block), scheduler.kinds(block)
    spatial = kinds.count(SPATIAL)
    sums_last = 0 < spatial < len(kinds) and set(kinds[spatial:]) == {REDUCTION}
    if not sums_last or len(statement.reads) != 2 or len(scheduler.schedule.get_loops(block)) != len(kinds):
        return None
    if not isinstance(getattr(getattr(statement.body, "value", None), "b", None), tirx.Mul):
        return None
    left, right = ([one.min for one in read.region] for read in statement.reads)
    sizes = [int(one.dom.extent) for one in statement.iter_vars]
    axes = {axis: statement.iter_vars[axis].var for axis in range(spatial)}
    rows = [axis for axis, var in axes.items() if not any(_uses(index, var) for index in right)]
    row = max(rows, key=lambda axis: (sizes[axis] > 1, axis), default=None)
    for axis, var in reversed(axes.items()):
        places = [place for place, index in enumerate(right) if var.same_as(index)]
        parts = [part for index in left if _uses(index, var) for part in _parts(index)]
        groups = [int(part.b) for part in parts if isinstance(part, tirx.FloorDiv) and var.same_as(part.a)]
        if places and sizes[axis] > 1 and (groups or not parts):
            return _Product(block, sizes, spatial, row, axis, groups[0] if groups else sizes[axis], places[0])
    return _Product(block, sizes, spatial, row, None, 1, 0)


def _tiles(rows: int, columns: int, cpu: Cpu, *, may_pad: bool) -> list[tuple[int, int]]:
    """Returns the rows and columns that the block of results in registers may have, the most promising first."""
    costs = {}
    for width in range(1, _MOST_VECTORS * cpu.lanes + 1):
        # LLVM keeps a vector in memory unless its width is a power of two.
        vectors = width // math.gcd(width, cpu.lanes)
        if columns % width and not (may_pad and width % cpu.lanes == 0):
            continue
        for height in range(1, min(rows, _MOST_ROWS, (cpu.registers - 1) // vectors - 1) + 1):
            step = max(height * vectors, _FEWEST_ACCUMULATORS) + 0.25 * height + 0.5 * vectors
            # Rows that do not divide need a branch each, and columns that do not divide need one in the epilogue.
            step *= (1.5 if rows % height else 1) * (1.15 if columns % width else 1)
            costs[height, width] = step * math.ceil(rows / height) * math.ceil(columns / width)
    return sorted(costs, key=costs.__getitem__)


class _ProductScheduler(Scheduler):
    def __init__(self, function: Any, cpu: Cpu, variant: int) -> None:
        super().__init__(function, cpu)
        self._tile_rank, self._swaps_loops = divmod(variant, 2)
        self.has_variant = not variant
        positions = function.attrs.get("layout_free_buffers", ())
        parameters = [function.params[int(position)] for position in positions]
        self._weights = [getattr(function, "buffer_map", {}).get(one, one) for one in parameters]
        # These blocks have a schedule, or need none.
        self._done: set[str] = set()

    def apply(self) -> None:
        self.inline_pointwise()
        products = [*filter(None, (_product(self, block) for block in self.blocks()))]
        for product in products[:1]:
            if product.column is None:
                self._sliding(product)
            else:
                self._tiled(product, product.column)
        for block in self.blocks():
            if self.schedule.get(block).name_hint not in self._done:
                self.any_block(block)

    def _finished(self, *blocks: Block) -> None:
        self._done.update(self.schedule.get(block).name_hint for block in blocks)

    def _left_input(self, product: _Product) -> Block | None:
        """Returns the block that pads the left operand. One that only copies it is inlined."""
        schedule = self.schedule
        left = _buffer(schedule.get(product.block).reads[0])
        for block in schedule.get_producers(product.block):
            if _buffer(schedule.get(block).writes[0]).same_as(left) and set(self.kinds(block)) == {SPATIAL}:
                source = _buffer(schedule.get(block).body.value)
                if (
                    source is None
                    or [*map(int, source.shape)] != [*map(int, left.shape)]
                    or schedule.get_producers(block)
                ):
                    return block
                schedule.compute_inline(block)
        return None

    def _pad(self, block: Block, at: Loop) -> list[Block]:
        """Fills with the padding and then copies, since a condition on each element would not vectorise."""
        if self.schedule.can_decompose_padding(block, at):
            return [self.schedule.decompose_padding(block, at), block]
        return [block]

    def _pack(self, product: _Product, width: int, height: int, *, is_weight: bool) -> None:
        """Lays the right operand out in panels of `width` columns, in the order in which the sum reads them."""
        schedule, place = self.schedule, product.column_index
        right = _buffer(schedule.get(product.block).reads[1])
        rank = len(right.shape)
        reuse = math.prod(product.sizes) / math.prod(map(int, right.shape))
        if (
            not is_weight
            and product.sizes[product.column or 0] % width == 0
            and reuse < (_REUSE_WORTH_PACKING if place == rank - 1 else height + 1)
        ):
            return
        copy = schedule.cache_read(product.block, 1, "global")

        def panels(*indices: Any) -> list[Any]:
            return [indices[place] // width, *indices[:place], *indices[place + 1 :], indices[place] % width]

        schedule.transform_layout(product.block, ("read", 1), panels)
        if is_weight:
            schedule.annotate(copy, _PACKS_WEIGHTS, True)
            self._finished(copy)

    def _widen(self, product: _Product, column: int, width: int) -> Block:
        """Adds columns of zeros up to a multiple of `width`, and returns the block that adds them to the operand."""
        schedule, block = self.schedule, product.block
        # TVM pads only a block whose indices are plain variables, so the windows are spelled out for that one step.
        windows = schedule.reindex(block, ("read", 0))
        schedule.pad_einsum(block, [width if axis == column else 1 for axis in range(len(product.sizes))])
        schedule.compute_inline(windows)
        schedule.compute_inline(schedule.get_consumers(block)[0])
        right = _buffer(schedule.get(block).reads[1])
        return next(one for one in schedule.get_producers(block) if _buffer(schedule.get(one).writes[0]).same_as(right))

    def _epilogue(self, product: _Product) -> Block:
        """Returns a pointwise block that takes each finished sum to the function's output, or to the next block."""
        schedule = self.schedule
        consumers = schedule.get_consumers(product.block)
        if len(consumers) == 1 and self.kinds(consumers[0]) == [SPATIAL] * product.spatial:
            statement = schedule.get(consumers[0])
            sums = _buffer(schedule.get(product.block).writes[0])
            [read] = [read for read in statement.reads if _buffer(read).same_as(sums)]
            axes = zip(statement.iter_vars, read.region, product.sizes, strict=False)
            if all(int(axis.dom.extent) == size and (size == 1 or axis.var.same_as(at.min)) for axis, at, size in axes):
                return consumers[0]
        return schedule.cache_write(product.block, 0, "global")

    def _tiled(self, product: _Product, column: int) -> None:
        schedule, block, sizes = self.schedule, product.block, product.sizes
        rows = 1 if product.row is None else sizes[product.row]
        tiles = _tiles(rows, product.group, self.cpu, may_pad=product.group == sizes[column])
        self.has_variant = self._tile_rank < len(tiles)
        height, width = tiles[self._tile_rank % len(tiles)]
        if padding := self._left_input(product):
            self._pad(padding, schedule.get_loops(padding)[0])
        right = _buffer(schedule.get(block).reads[1])
        right_bytes = 4 * math.prod(map(int, right.shape))
        is_weight = any(right.same_as(weight) for weight in self._weights)
        epilogue = self._epilogue(product)
        widening = self._widen(product, column, width) if sizes[column] % width else None
        self._pack(product, width, height, is_weight=is_weight)
        if widening:
            schedule.compute_inline(widening)
        is_transposed = column != product.spatial - 1
        if is_transposed:
            schedule.transform_layout(block, ("write", 0), lambda *at: [*at[:column], *at[column + 1 :], at[column]])
        store = schedule.cache_write(block, 0, "local")

        loops = list(schedule.get_loops(block))
        others = [loop for axis, loop in enumerate(loops[: product.spatial]) if axis not in (column, product.row)]
        sums = loops[product.spatial :]
        panel, lane = schedule.split(loops[column], [None, width])
        band, row = schedule.split(
            schedule.add_unit_loop(lane) if product.row is None else loops[product.row], [None, height]
        )
        # Whichever operand the inner of the two loops goes through should stay in the cache.
        is_panel_inner = (right_bytes <= CACHE_BYTES or not is_transposed) != bool(self._swaps_loops)
        outer = [*others, panel] if is_panel_inner else [*others[:1], panel, *others[1:]]
        if self._swaps_loops and not is_transposed:
            outer, band = [*others, band], panel
        schedule.reorder(*outer, band, *sums, row, lane)
        schedule.reverse_compute_at(store, band, preserve_unit_loops=True)
        # A transposing epilogue takes a whole row of the image, so that it writes whole cache lines.
        schedule.reverse_compute_at(epilogue, outer[-1] if is_transposed else band, preserve_unit_loops=True)
        stored = schedule.get_loops(store)[-product.spatial :]
        schedule.reorder(*stored[:column], *stored[column + 1 :], stored[column])
        for loop in (*stored[:column], *stored[column + 1 :]):
            schedule.unroll(loop)
        self.in_registers(stored[column])
        self._vectorise(schedule.get_loops(epilogue)[-1])
        schedule.unroll(row)
        self.in_registers(lane)
        self.parallel(outer if is_transposed else [*outer, band], math.prod(sizes))
        self._finished(schedule.decompose_reduction(block, sums[0]), block, store, epilogue)

    def _vectorise(self, loop: Loop) -> None:
        width = largest_divisor(self.extent(loop), self.cpu.lanes)
        if width >= 4:
            self.schedule.vectorize(self.schedule.split(loop, [None, width])[1])

    def _sliding(self, product: _Product) -> None:
        """Takes a depthwise convolution one channel at a time, with vectors along the image's rows."""
        schedule, block = self.schedule, product.block
        if product.spatial < 3 or product.row != product.spatial - 1:
            return
        padding, epilogue = self._left_input(product), self._epilogue(product)
        loops = list(schedule.get_loops(block))
        channels, sums = loops[:2], loops[product.spatial :]
        schedule.reverse_compute_at(epilogue, channels[1], preserve_unit_loops=True)
        if padding:
            schedule.compute_at(padding, channels[1], preserve_unit_loops=True)
            self._finished(*self._pad(padding, schedule.get_loops(padding)[2]))
        vectors, lane = schedule.split(
            loops[product.row], [None, largest_divisor(product.sizes[product.row], self.cpu.lanes)]
        )
        schedule.reorder(vectors, *sums, lane)
        schedule.vectorize(lane)
        for loop in sums if self.extent(*sums) <= _MOST_UNROLLED_TAPS else ():
            schedule.unroll(loop)
        self._vectorise(schedule.get_loops(epilogue)[-1])
        self.parallel(channels, math.prod(product.sizes))
        self._finished(schedule.decompose_reduction(block, sums[0]), block, epilogue)


def rule_variant(function: Any, cpu: Cpu, variant: int) -> Any:
    """Returns a product's schedule, or None if it has no such variant.

    Variant 0 is the rules' choice. The others take later tiles, and the odd ones swap the two outer loops.
    """
    # Loops of unknown extent raise TypeError.
    with contextlib.suppress(s_tir.ScheduleError, TypeError):
        scheduler = _ProductScheduler(function, cpu, variant)
        scheduler.apply()
        return scheduler.schedule if scheduler.has_variant else None
    return None


def rule_schedule(function: Any, cpu: Cpu) -> Any:
    """Returns the schedule that the rules give a function."""
    return rule_variant(function, cpu, 0) or plain_schedule(function, cpu)
