"""Replaces Relax operators with Lockstep's kernels, and keeps images channels-last between them.

Whatever has no rule here is left to TVM's own definition of the operator.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm import kernels, vector_math
from lockstep_services.engines.tvm.compat import (
    constant_value,
    dtype_of,
    float_shape,
    mutate,
    operator_name,
    with_arguments,
)
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm.quantized import IntegerProduct, Quantization, QuantParams
from lockstep_services.engines.tvm.tasks import ChooseTile, Task

Expr = Any

# These values of TVM's OpPatternKind say what FuseOps may join a kernel with.
_ELEMENTWISE, _INJECTIVE, _REDUCTION, _TAKES_EPILOGUE = 0, 2, 3, 4

_POINTWISE = frozenset(
    [
        "abs",
        "add",
        "clip",
        "divide",
        "log",
        "maximum",
        "minimum",
        "multiply",
        "negative",
        "power",
        "rsqrt",
        "sqrt",
        "square",
        "subtract",
        "nn.leakyrelu",
        "nn.relu",
        "nn.softplus",
    ]
) | frozenset(vector_math.FUNCTIONS)


@dataclass(frozen=True)
class _QuantizedTensor:
    """Holds a tensor of integer codes with its scale and zero point."""

    tensor: Expr
    # This is true if the tensor is channels-last.
    is_image: bool
    params: QuantParams


def _integers(values: Any) -> list[int]:
    return [int(value) for value in values]


@relax.expr_functor.mutator
class _Simplifier(relax.PyExprMutator):
    """Rewrites the importer's output as `simplify` describes."""

    def __init__(self, module: Any, quantization: Quantization) -> None:
        super().__init__(module)
        self._quantization = quantization

    def _constant(self, expr: Expr) -> Array | None:
        return constant_value(self.lookup_binding(expr) if isinstance(expr, relax.Var) else expr)

    def visit_call_(self, call: Expr) -> Expr:
        call = self.visit_expr_post_order(call)
        # The importer lowers Clip itself, and an opaque kernel would end the channels-last layout.
        bound = (
            re.fullmatch(r"(maximum|minimum)[0-9]*", call.args[0].name_hint)
            if operator_name(call) == "call_tir"
            else None
        )
        if bound and len(call.args[1].fields) == 2:
            return getattr(relax.op, bound[1])(*call.args[1].fields)
        if operator_name(call) in ("reshape", "expand_dims", "permute_dims") and (shape := float_shape(call)):

            def move(array: Array) -> Array:
                if operator_name(call) == "permute_dims":
                    return array.transpose(call.attrs.axes and _integers(call.attrs.axes)).copy()
                return array.reshape(shape)

            if (weights := self._constant(call.args[0])) is not None:
                if quantized := self._quantization.lookup(weights):
                    self._quantization.remember(move(weights), quantized.moved(move))
                return relax.const(move(weights))
        if operator_name(call) == "dequantize" and float_shape(call):
            codes, scale, zero = map(self._constant, call.args)
            is_known = codes is not None and codes.dtype.name in ("int8", "uint8", "int32")
            if is_known and codes is not None and scale is not None and zero is not None and scale.dtype == np.float32:
                return relax.const(self._quantization.dequantized(codes, scale, zero, int(call.attrs.axis)))
        return call


def simplify(module: Any, quantization: Quantization) -> Any:
    """Turns a lowered Clip back into operators, and rearranges and dequantizes weights.

    It does the latter directly, because FoldConstant would compile a kernel for each weight.
    """
    return mutate(module, _Simplifier(module, quantization))


@relax.expr_functor.mutator
class _Lowering(relax.PyExprMutator):
    """Applies one rule to each operator that has a kernel.

    A rule returns the operator's value in its usual layout. Where every reader takes the channels-last form instead,
    the transpose back is dead code.
    """

    def __init__(self, module: Any, cpu: Cpu, choose: ChooseTile, quantization: Quantization) -> None:
        super().__init__(module)
        self._quantization = quantization
        self._choose = choose
        self._cpu = cpu
        self._definitions = relax.analysis.get_var2val(module["main"])
        # This maps the call that made an image to its [batch, pixels, channels] form.
        self._images: dict[Expr, Expr] = {}
        # This is keyed by the call that quantized or dequantized a tensor.
        self._codes: dict[Expr, _QuantizedTensor] = {}

    def visit_call_(self, call: Expr) -> Expr:
        name = operator_name(call)
        if name == "dequantize" and (restored := self._dequantize(call)) is not None:
            return restored
        if name == "astype" and (rounded := self._rounded_to_half(call)) is not None:
            return rounded
        rules: dict[str, Callable[[Expr], Expr | None]] = {
            "matmul": self._matmul,
            "nn.conv2d": self._convolution,
            "nn.softmax": self._softmax,
            "nn.layer_norm": self._layer_norm,
            "mean": self._mean,
            "nn.adaptive_avg_pool2d": self._global_pool,
            "nn.max_pool2d": self._pool,
            "nn.avg_pool2d": self._pool,
            "concat": self._concat,
        }
        rule = self._pointwise if name in _POINTWISE else rules.get(name)
        operands = call.args[0].fields if name == "concat" and isinstance(call.args[0], relax.Tuple) else call.args
        tensors = operands[:1] if name == "clip" else operands
        if rule and float_shape(call) and all(float_shape(operand) is not None for operand in tensors):
            lowered = rule(call)
            if lowered is not None:
                return lowered
        return self.visit_expr_post_order(call)

    def _emit(self, expr: Expr) -> Expr:
        return self.builder_.emit(expr)

    def _kernel(self, name: str, pattern: int, compute: Callable[..., Any], *operands: Expr) -> Expr:
        attributes = {"op_pattern": pattern}
        return self._emit(self.builder_.call_te(compute, *operands, primfunc_name_hint=name, primfunc_attrs=attributes))

    def _weights(self, operand: Expr) -> Array | None:
        return constant_value(self._definitions.get(operand, operand))

    def _known_image(self, operand: Expr) -> Expr | None:
        return self._images.get(self._definitions.get(operand))

    def _image(self, operand: Expr) -> Expr:
        if (known := self._known_image(operand)) is not None:
            return known
        batch, channels, _, _ = shape = [1, 1, 1, 1, *_shape(operand)][-4:]
        if (weights := self._weights(operand)) is not None:
            return relax.const(weights.reshape(batch, channels, -1).swapaxes(1, 2).copy())
        return self._channels_last(self.visit_expr(operand), shape)

    def _channels_last(self, tensor: Expr, shape: list[int]) -> Expr:
        flat = self._emit(relax.op.reshape(tensor, (*shape[:2], shape[2] * shape[3])))
        return self._emit(relax.op.permute_dims(flat, (0, 2, 1)))

    def _rounded_to_half(self, call: Expr) -> Expr | None:
        """Keeps an image channels-last through a cast to float16 and back."""
        source = self._definitions.get(call.args[0])
        if operator_name(source) != "astype" or (dtype_of(source), dtype_of(call)) != ("float16", "float32"):
            return None
        if (image := self._known_image(source.args[0])) is None:
            return None
        narrow = self._emit(relax.op.astype(image, "float16"))
        return self._register_image(call, self._emit(relax.op.astype(narrow, "float32")))

    def _dequantize(self, call: Expr) -> Expr | None:
        source = self._definitions.get(call.args[0])
        if not isinstance(source, relax.Call) or operator_name(source) != "quantize" or not float_shape(source.args[0]):
            return None
        quantize_params, dequantize_params = (
            QuantParams.of(*map(self._weights, one.args[1:])) for one in (source, call)
        )
        if not (quantize_params and dequantize_params and float_shape(call)):
            return None
        if source not in self._codes:
            image = self._known_image(source.args[0])
            values = self.visit_expr(source.args[0]) if image is None else image
            self._codes[source] = _QuantizedTensor(
                self._kernel("quantize", _ELEMENTWISE, quantize_params.quantize, values),
                image is not None,
                quantize_params,
            )
        codes = self._codes[call] = replace(self._codes[source], params=dequantize_params)
        values = self._kernel("dequantize", _ELEMENTWISE, dequantize_params.dequantize, codes.tensor)
        return self._register_image(call, values) if codes.is_image else values

    def _in_integers(self, call: Expr, task: Task, as_matrix: Callable[[Array], Array]) -> Expr | None:
        """Returns an integer kernel for a product, if there is one.

        It counts each product of a dequantized operand, whichever way that is computed.
        """
        left, weights, quantization = call.args[0], self._weights(call.args[1]), self._quantization
        codes = self._codes.get(self._definitions.get(left))
        quantized = None if weights is None else quantization.lookup(weights)
        is_dense = len(task.right) == 2 and (not task.window or int(call.attrs.groups) == 1)
        product = None
        if codes and quantized and is_dense and quantization.uses_integers and (task.window or not codes.is_image):
            product = IntegerProduct.of(codes.params, quantized.moved(as_matrix), task.result, task.window, self._cpu)
        if not (codes and product):
            if codes or quantized:
                quantization.float_products += 1
            return None
        quantization.integer_products += 1
        tensor = self._channels_last(codes.tensor, _shape(left)) if task.window and not codes.is_image else codes.tensor
        constants = map(relax.const, product.constants)
        return self._kernel(f"int8_{task.kind}", _TAKES_EPILOGUE, product.compute, tensor, *constants)

    def _register_image(self, call: Expr, image: Expr) -> Expr:
        """Remembers a call's channels-last result, and returns it in the usual layout."""
        self._images[call] = image
        return relax.op.reshape(self._emit(relax.op.permute_dims(image, (0, 2, 1))), _shape(call))

    def _apply(self, call: Expr, operands: list[Expr]) -> Expr:
        if function := vector_math.FUNCTIONS.get(operator_name(call)):
            return self._kernel(operator_name(call).removeprefix("nn."), _ELEMENTWISE, function, *operands)
        return self._emit(with_arguments(call, operands))

    def _pointwise(self, call: Expr) -> Expr | None:
        shape = _shape(call)
        # Bounds and scalars broadcast in any layout.
        tensors = [operand for operand in call.args if float_shape(operand)]
        whole_planes = all([1, 1, *_shape(tensor)][-2:] in (shape[-2:], [1, 1]) for tensor in tensors)
        if len(shape) == 4 and whole_planes and any(self._known_image(tensor) is not None for tensor in tensors):
            operands = [self._image(x) if float_shape(x) else self.visit_expr(x) for x in call.args]
            return self._register_image(call, self._apply(call, operands))
        return self._apply(call, [self.visit_expr(operand) for operand in call.args])

    def _matmul(self, call: Expr) -> Expr | None:
        left, right = call.args
        if min(len(_shape(left)), len(_shape(right))) < 2:
            return None
        task = Task("matmul", *(tuple(_shape(tensor)) for tensor in (left, right, call)))  # type: ignore[arg-type]
        if (result := self._in_integers(call, task, lambda matrix: matrix)) is not None:
            return result
        weights = self._weights(right)
        return self._product(task, self.visit_expr(left), self.visit_expr(right) if weights is None else weights)

    def _product(self, task: Task, left: Expr, right: Expr | Array) -> Expr:
        tile = self._choose(task)
        if isinstance(right, np.ndarray):
            panels = relax.const(task.packed(right, tile))
        else:
            panels = self._kernel("pack", _INJECTIVE, lambda x: kernels.pack(x, tile.columns), right)
        return self._kernel(task.kind, _TAKES_EPILOGUE, lambda a, b: task.compute(a, b, tile), left, panels)

    def _convolution(self, call: Expr) -> Expr | None:
        attributes, weights = call.attrs, self._weights(call.args[1])
        if weights is None or (attributes.data_layout, attributes.kernel_layout) != ("NCHW", "OIHW"):
            return None
        source, (_, channels, *result), groups = _shape(call.args[0]), _shape(call), int(attributes.groups)
        geometry = (source[2:], result, weights.shape[2:], attributes.strides, attributes.dilation, attributes.padding)
        window = kernels.Window(*(tuple(_integers(sizes)) for sizes in geometry))
        if min(window.padding) < 0:
            return None

        def as_matrix(array: Array) -> Array:
            return array.transpose(2, 3, 1, 0).reshape(-1, channels)

        matrix = as_matrix(weights)
        task = Task(
            "depthwise" if groups == channels == source[1] else "conv",
            (source[0], math.prod(source[2:]), source[1]),
            matrix.shape,
            (source[0], math.prod(result), channels),
            window,
        )
        image = self._in_integers(call, task, as_matrix)
        return self._register_image(
            call, self._product(task, self._image(call.args[0]), matrix) if image is None else image
        )

    def _pool(self, call: Expr) -> Expr | None:
        image, attributes = self._known_image(call.args[0]), call.attrs
        if image is None or attributes.layout != "NCHW":
            return None
        batch, channels, height, width = _shape(call.args[0])
        pooled = getattr(relax.op.nn, operator_name(call).removeprefix("nn."))(
            self._emit(relax.op.reshape(image, (batch, height, width, channels))),
            *map(_integers, (attributes.pool_size, attributes.strides, attributes.padding, attributes.dilation)),
            ceil_mode=bool(attributes.ceil_mode),
            count_include_pad=bool(attributes.count_include_pad),
            layout="NHWC",
        )
        flat = relax.op.reshape(self._emit(pooled), (batch, math.prod(_shape(call)[2:]), channels))
        return self._register_image(call, self._emit(flat))

    def _concat(self, call: Expr) -> Expr | None:
        parts = call.args[0].fields
        if len(_shape(call)) != 4 or call.attrs.axis is None or int(call.attrs.axis) % 4 != 1:
            return None
        if all(self._known_image(part) is None for part in parts):
            return None
        return self._register_image(call, self._emit(relax.op.concat([self._image(part) for part in parts], 2)))

    def _global_pool(self, call: Expr) -> Expr | None:
        return self._mean_of_pixels(call) if _shape(call)[2:] == [1, 1] else None

    def _mean_of_pixels(self, call: Expr) -> Expr | None:
        if (image := self._known_image(call.args[0])) is None:
            return None
        means = self._emit(relax.op.mean(image, 1, keepdims=True))
        return self._register_image(call, means) if len(_shape(call)) == 4 else relax.op.reshape(means, _shape(call))

    def _axes(self, call: Expr, axes: Any) -> list[int]:
        rank = len(_shape(call.args[0]))
        return sorted(axis % rank - rank for axis in _integers(axes or []))

    def _row_kernel(self, call: Expr, compute: Callable[..., Any]) -> Expr:
        compute = functools.partial(compute, lanes=self._cpu.lanes)
        return self._kernel(
            operator_name(call).removeprefix("nn."), _REDUCTION, compute, *map(self.visit_expr, call.args)
        )

    def _mean(self, call: Expr) -> Expr | None:
        axes = self._axes(call, call.attrs.axis)
        if axes == [-1] and call.attrs.keepdims:
            return self._row_kernel(call, kernels.mean)
        return self._mean_of_pixels(call) if axes == [-2, -1] else None

    def _softmax(self, call: Expr) -> Expr | None:
        return self._row_kernel(call, kernels.softmax) if self._axes(call, [call.attrs.axis]) == [-1] else None

    def _layer_norm(self, call: Expr) -> Expr | None:
        attributes = call.attrs
        is_plain = all(_shape(operand) == _shape(call)[-1:] for operand in call.args[1:])
        if not (is_plain and attributes.center and attributes.scale and self._axes(call, attributes.axes) == [-1]):
            return None
        return self._row_kernel(call, functools.partial(kernels.layer_norm, epsilon=float(attributes.epsilon)))


def _shape(expr: Expr) -> list[int]:
    shape = float_shape(expr)
    assert shape is not None, "rules run on float32 tensors of known shape only"
    return shape


def lower_to_kernels(module: Any, cpu: Cpu, choose: ChooseTile, quantization: Quantization) -> Any:
    # A channels-last form made in one block would not be visible in another.
    if len(module["main"].body.blocks) != 1:
        return module
    return mutate(module, _Lowering(module, cpu, choose, quantization))
