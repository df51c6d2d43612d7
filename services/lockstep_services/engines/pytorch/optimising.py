"""Applies what PyTorch offers without a compiler. This file goes into exports as it is.

Each step replaces some of a module's weights or methods in place, and can be undone. Packed weights serve any call.
Folding and channels-last hold for the calls that the model was seen to make, so each shape needs its own check.
"""

import contextlib
import functools
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

_LINEAR = (torch.nn.functional.linear, torch.ops.aten.linear.default)
_ADDMM = (torch.addmm, torch.ops.aten.addmm.default)
_CONV = (torch.conv2d, torch.ops.aten.conv2d.default)
_CONV_DEFAULTS: list[Any] = [None, None, None, 1, 0, 1, 1]
_ABSENT = object()
# On fewer pixels, a pointwise convolution takes less time than oneDNN needs to set a call up.
_FEWEST_PACKED_PIXELS = 16


@dataclass
class Swap:
    """Exchanges one entry of a module's dictionaries for another. Exchanging again undoes that."""

    table: dict[str, Any]
    key: str
    other: Any

    def exchange(self) -> None:
        current = self.table.get(self.key, _ABSENT)
        if self.other is _ABSENT:
            del self.table[self.key]
        else:
            self.table[self.key] = self.other
        self.other = current


@dataclass(frozen=True)
class _Layer:
    """Describes a call that oneDNN can make with packed weights."""

    x: Any
    weight: Any
    bias: Any
    # This is a convolution's padding, stride, dilation and groups. A linear layer has none.
    window: tuple[Any, ...] = ()
    is_transposed: bool = False

    @property
    def is_worth_packing(self) -> bool:
        is_pointwise = self.weight.shape[2:] == (1, 1)
        return not is_pointwise or int(self.x.numel()) // int(self.x.shape[1]) >= _FEWEST_PACKED_PIXELS


def _pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else [*value, *value][:2]


def _layer(function: Any, args: Sequence[Any], kwargs: Any) -> _Layer | None:
    layer = None
    if function in _LINEAR and not kwargs:
        layer = _Layer(args[0], args[1], args[2] if args[2:] else None)
    elif function in _ADDMM and set((kwargs or {}).values()) <= {1}:
        layer = _Layer(args[1], args[2], args[0], is_transposed=True)
    elif function in _CONV and not kwargs:
        x, weight, bias, stride, padding, dilation, groups = [*args, *_CONV_DEFAULTS[len(args) :]]
        if x.ndim == 4 and not isinstance(padding, str):
            layer = _Layer(x, weight, bias, (_pair(padding), _pair(stride), _pair(dilation), groups))
    if not layer or layer.weight.ndim != (4 if layer.window else 2) or layer.x.ndim < 2:
        return None
    filters = layer.weight.shape[1 if layer.is_transposed else 0]
    has_plain_bias = layer.bias is None or layer.bias.shape == (filters,)
    has_values = layer.x.numel() and layer.weight.numel()
    return layer if has_plain_bias and has_values and layer.x.dtype == layer.weight.dtype else None


def _widened(kernel: Any, x: Any, packed: Any, bias: Any, *settings: Any) -> Any:
    """Sums in float32 and rounds the result, as PyTorch's slow kernels for float16 do on a CPU that lacks that type."""
    return kernel(x.float(), packed, None if bias is None else bias.float(), *settings).to(x.dtype)


class Packed(torch.Tensor):
    """Stands for weights that are held only in oneDNN's layout. Any other use of them unpacks them first."""

    packed: Any
    is_transposed: bool
    # These are the function, settings, shape and dtype of its last call, and the kernel with the settings for that.
    last_call: tuple[Any, ...] = ()
    last_kernel: tuple[Any, tuple[Any, ...]]

    @classmethod
    def of(cls, layer: _Layer) -> "Packed":
        weight, mkldnn = layer.weight.detach(), torch.ops.mkldnn
        made: Packed = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        made.is_transposed = layer.is_transposed
        weight = weight.float()
        if layer.window:
            made.packed = mkldnn._reorder_convolution_weight(weight.contiguous(), *layer.window, [*layer.x.shape])
        else:
            rows = layer.x.numel() // layer.x.shape[-1]
            made.packed = mkldnn._reorder_linear_weight(
                (weight.t() if layer.is_transposed else weight).contiguous(), rows
            )
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Working a call out anew would take a third as long as a small layer does.
        if len(args) > 2 and not kwargs and type(args[0]) is torch.Tensor and type(args[1]) is cls:
            x, weight, bias = args[:3]
            if weight.last_call == (function, args[3:], x.shape, x.dtype):
                kernel, settings = weight.last_kernel
                return kernel(x, weight.packed, bias, *settings)
        with torch._C.DisableTorchFunctionSubclass():
            layer = _layer(function, args, kwargs)
            if not (
                layer and isinstance(weight := layer.weight, Packed) and weight.is_transposed == layer.is_transposed
            ):
                return function(*args, **(kwargs or {}))
            operator = torch.ops.mkldnn._convolution_pointwise if layer.window else torch.ops.mkldnn._linear_pointwise
            # A fused activation would turn NaN into zero.
            settings = (*layer.window, "none", [], "")
            weight.last_call = (function, args[3:], layer.x.shape, layer.x.dtype)
            kernel = (
                operator.default if weight.dtype == torch.float32 else functools.partial(_widened, operator.default)
            )
            weight.last_kernel = kernel, settings
            return kernel(layer.x, weight.packed, layer.bias, *settings)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)


def unpacked(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    dense = value.packed.to_dense().to(value.dtype)
    return dense.t() if value.is_transposed else dense.reshape(value.shape)


class _Uses(TorchFunctionMode):
    """Notes, by the id of each tensor, the calls that compute with it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, list[_Layer | None]] = defaultdict(list)
        # These stay alive, so that their ids are not used again.
        self.kept: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(one, torch.Tensor) for one in tree_flatten(result)[0]):
            layer = _layer(function, args, kwargs)
            for one in (one for one in tree_flatten((args, kwargs))[0] if isinstance(one, torch.Tensor)):
                self.calls[id(one)].append(layer if layer and layer.weight is one else None)
                self.kept.append(one)
        return result


def _uses(model: Any, inputs: Sequence[Any]) -> _Uses:
    uses = _Uses()
    with uses:
        # The caller uses the outputs.
        tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, model(*inputs))
    return uses


def _weights(model: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for module in model.modules():
        for table in () if isinstance(module, torch.jit.ScriptModule) else (module._parameters, module._buffers):
            yield from ((table, key, value) for key, value in table.items() if value is not None)


def _packed(model: Any, inputs: Sequence[Any], dtype: Any, *ranks: int) -> list[Swap]:
    if not hasattr(torch.ops.mkldnn, "_reorder_convolution_weight") or any(one.is_cuda for one in inputs):
        return []
    candidates = [one for one in _weights(model) if one[2].ndim in ranks and one[2].dtype == dtype]
    calls = _uses(model, inputs).calls if candidates else {}
    return [
        Swap(table, key, Packed.of(layers[0]))
        for table, key, weight in candidates
        if (layers := calls.get(id(weight))) and layers[0] and all(layers) and layers[0].is_worth_packing
    ]


def _channels_last(model: Any, _inputs: Sequence[Any]) -> list[Swap]:
    return [
        Swap(table, key, weight.detach().contiguous(memory_format=torch.channels_last))
        for table, key, weight in _weights(model)
        if weight.ndim == 4 and weight.is_floating_point() and len(weight) > 1 and not isinstance(weight, Packed)
    ]


def _folded_norms(model: Any, inputs: Sequence[Any]) -> list[Swap]:
    """Folds each batch norm into the convolution whose result only it reads."""
    modules = [one for one in model.modules() if type(one) in (torch.nn.Conv2d, torch.nn.BatchNorm2d)]
    calls: list[tuple[Any, Any, Any]] = []
    if not any(isinstance(one, torch.nn.BatchNorm2d) for one in modules):
        return []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.callback(module.register_forward_hook(lambda one, x, y: calls.append((one, x[0], y))).remove)
        uses = _uses(model, inputs).calls
    counts = Counter(module for module, _, _ in calls)
    makers = {id(y): one for one, _, y in calls if isinstance(one, torch.nn.Conv2d) and counts[one] == 1}
    swaps = []
    for norm, x, _ in (call for call in calls if isinstance(call[0], torch.nn.BatchNorm2d) and counts[call[0]] == 1):
        conv = makers.get(id(x))
        is_private = conv and len(uses[id(x)]) == len(uses[id(conv.weight)]) == 1 and "weight" in conv._parameters
        if conv and is_private and norm.running_var is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = torch.nn.utils.fusion.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            swaps += [Swap(conv._parameters, "weight", weight), Swap(conv._parameters, "bias", bias)]
            swaps.append(Swap(vars(norm), "forward", lambda x: x))
    return swaps


def _of_script(model: Any, optimise: Callable[[Any], Any]) -> list[Swap]:
    script = model._modules.get("inner")
    return [Swap(model._modules, "inner", optimise(script))] if isinstance(script, torch.jit.ScriptModule) else []


def _for_inference(script: Any) -> Any:
    # It changes a frozen module in place, and the step must be able to undo itself.
    copy = io.BytesIO()
    torch.jit.save(script, copy)
    copy.seek(0)
    return torch.jit.optimize_for_inference(torch.jit.load(copy).eval())


class Autocast(torch.nn.Module):
    """Computes in a narrower float type where PyTorch deems that safe, and gives outputs of the model's own types."""

    def __init__(self, model: Any, inputs: Sequence[Any], precision: str, dtypes: Sequence[str], device: str) -> None:
        """`dtypes` names the type of each tensor that the model returns."""
        super().__init__()
        self.model = model
        self._device, self._dtype = device, {"bf16": torch.bfloat16, "f16": torch.float16}[precision]
        self._dtypes = [getattr(torch, name) for name in dtypes]
        weights = [*_weights(model)] if isinstance(model, torch.nn.Module) else []
        # Autocast would convert the weights again on every call.
        if weights:
            calls = _uses(model, [one.clone() for one in inputs]).calls
            for table, key, weight in weights:
                if weight.dtype == torch.float32 and calls.get(id(weight)) and all(calls[id(weight)]):
                    table[key] = weight.detach().to(self._dtype)

    def forward(self, *tensors: Any) -> Any:
        with torch.autocast(self._device, self._dtype):
            leaves, structure = tree_flatten(self.model(*tensors))
        dtypes = iter(self._dtypes)
        return tree_unflatten([x.to(next(dtypes)) if isinstance(x, torch.Tensor) else x for x in leaves], structure)


# Each step is given the model as the earlier ones have left it, and returns no swaps if it does not apply.
STEPS: dict[str, Callable[[Any, Sequence[Any]], list[Swap]]] = {
    "freezing": lambda model, inputs: _of_script(model, torch.jit.freeze) or _folded_norms(model, inputs),
    "packed-script": lambda model, _: _of_script(model, _for_inference),
    "packed-linear": lambda model, inputs: _packed(model, inputs, torch.float32, 2),
    "packed-conv": lambda model, inputs: _packed(model, inputs, torch.float32, 4),
    "packed-float16": lambda model, inputs: _packed(model, inputs, torch.float16, 2, 4),
    "channels-last": _channels_last,
}


def exchange(swaps: Sequence[Swap]) -> None:
    for swap in swaps:
        swap.exchange()


def apply(model: Any, inputs: Sequence[Any], steps: Sequence[str]) -> None:
    """Applies those of the steps that change the model. Inference mode is left to the caller."""
    for name in (name for name in steps if name in STEPS):
        exchange(STEPS[name](model, [one.clone() for one in inputs]))
