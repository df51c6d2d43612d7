"""Records the PyTorch calls that an imported model makes, as straight-line code.

The importer walks the ONNX graph in Python on every call, and recomputes shapes as it goes.
Timing that would time the importer. What is left here is what a model written in PyTorch would do.
"""

import contextlib
import operator
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from lockstep_services.engines.pytorch import any_size

# The answers to these queries do not depend on a tensor's values.
_METADATA = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "dtype",
        "device",
        "layout",
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "requires_grad",
        "is_cuda",
        "is_nested",
        "result_type",
        "__len__",
    ]
)
# This is keyed by function, because some methods go by another name: `__pow__` calls itself `pow`.
_METHODS = {member: name for name in dir(torch.Tensor) if callable(member := getattr(torch.Tensor, name))}


class NotRecordable(Exception):
    """Signals that the calls depend on the inputs' values, so one recording would not hold for other inputs."""


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class _KernelMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Hiding from dynamo would import it, which takes seconds.
        return False


class _DataDependenceDetector(_KernelMode):
    """Checks the kernels under one recorded call for results that depend on the data."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
        # Only a boolean mask makes the result's shape vary.
        if function is torch.ops.aten.index.Tensor:
            tensors = [index for index in tensors[1:] if index.dtype == torch.bool]
        if by_value and not all(id(tensor) in recorder.constants for tensor in tensors):
            recorder.mark_unrecordable(f"the result of {function} depends on the data")
        if function._schema.is_mutable and id(args[0]) in recorder.constants:
            recorder.mark_unrecordable(f"{function} writes into a constant")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchFunctionMode):
    """Adds each call that depends on the inputs to an FX graph."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph = torch.fx.Graph()
        self.root_module = torch.nn.Module()
        self.reason = ""
        # These are keyed by id. Each keeps its tensor beside the node, so that the id is not used again.
        self.variables = {id(x): (x, self.graph.placeholder(f"input{i}")) for i, x in enumerate(inputs)}
        self.constants: dict[int, tuple[Any, Any]] = {}

    def mark_unrecordable(self, reason: str) -> None:
        # Nothing is raised here, because the converter catches exceptions to try other ways.
        self.reason = self.reason or reason

    def argument(self, value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if isinstance(value, torch.Size):
            return tuple(value)
        if not isinstance(value, torch.Tensor):
            return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
        if id(value) in self.variables:
            return self.variables[id(value)][1]
        if id(value) not in self.constants:
            name = f"constant{len(self.constants)}"
            self.root_module.register_buffer(name, value.detach())
            self.constants[id(value)] = (value, self.graph.get_attr(name))
        return self.constants[id(value)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name(function)
        varies = any(id(leaf) in self.variables for leaf in tree_flatten((args, kwargs))[0])
        reads_sizes = getattr(function, "__module__", "") == any_size.__name__
        if self.reason or not varies or (name in _METADATA and not reads_sizes):
            return function(*args, **kwargs)
        if not reads_sizes and name in ("reshape", "view", "expand"):
            args = (args[0], *tree_map(self._plain_size, args[1:]))
        elif name == "__getitem__" and isinstance(args[1], list) and not isinstance(args[1][-1], int):
            # A list means the same, but gives a warning on every call.
            args = (args[0], tuple(args[1]))
        call_args, call_kwargs = tree_map(self.argument, (args, kwargs))
        with contextlib.nullcontext() if reads_sizes else _DataDependenceDetector(self):
            result = function(*args, **kwargs)
        if function.__name__ == "__get__":
            node = self.graph.call_function(getattr, (call_args[0], name))
        elif method := _METHODS.get(function):
            node = self.graph.call_method(method, tuple(call_args), call_kwargs)
        else:
            node = self.graph.call_function(function, tuple(call_args), call_kwargs)
        if isinstance(result, torch.Tensor):
            self.variables[id(result)] = (result, node)
        elif isinstance(result, tuple | list) and all(isinstance(part, torch.Tensor) for part in result) and result:
            for index, part in enumerate(result):
                self.variables[id(part)] = (part, self.graph.call_function(operator.getitem, (node, index)))
        elif name != "__setitem__":
            self.mark_unrecordable(f"{name} hands the data to Python")
        return result

    def _plain_size(self, size: Any) -> Any:
        """Turns a constant size into an int. The converter passes sizes as tensors, which cost a kernel call each."""
        return int(size) if isinstance(size, torch.Tensor) and id(size) not in self.variables else size


class _RandomnessDetector(_KernelMode):
    """Notes whether any kernel draws random numbers."""

    seen = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in function.tags and "attention" not in str(function)
        return function(*args, **(kwargs or {}))


def record(module: Any, inputs: Sequence[Any]) -> Any:
    """Returns a straight-line module that computes the same. Raises NotRecordable, or whatever the module raises."""
    recorder, randomness = _Recorder(inputs), _RandomnessDetector()
    with randomness, recorder:
        outputs = module(*inputs)
    if recorder.reason or randomness.seen:
        raise NotRecordable(recorder.reason or "it draws random numbers")
    recorder.graph.output(tree_map(recorder.argument, outputs))
    return torch.fx.GraphModule(recorder.root_module, recorder.graph)


def source_of(recorded: Any) -> str:
    """Returns a Python file that defines a recording's calls as the class `Model`."""
    names = recorded.graph.python_code("self").globals
    used = {name: one for name, one in names.items() if getattr(one, "__module__", "") == any_size.__name__}
    functions = Path(any_size.__file__).read_text(encoding="utf-8") if used else ""
    imports = "import operator\nfrom math import inf, nan\n\nimport torch\nfrom torch import device\n"
    aliases = "".join(f"{name} = {function.__name__}\n" for name, function in used.items())
    code = textwrap.indent(recorded.code.strip(), "    ")
    return f"{functions}{imports}{aliases}\n\nclass Model(torch.nn.Module):\n{code}\n"
