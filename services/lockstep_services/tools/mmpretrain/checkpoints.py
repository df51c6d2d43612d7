"""Reads the weights out of an OpenMMLab checkpoint, and runs none of the code that its metadata names."""

import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from lockstep_services.engine_api.adapter import Unsupported

_ALLOWED = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _Ignored(dict[Any, Any]):
    """Stands in for every other class and function. It takes whatever a pickle does to it, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __call__(self, *_: object, **__: object) -> "_Ignored":
        return _Ignored()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def _take(self, *_: object) -> None:
        pass

    __setstate__ = append = extend = add = _take


class _WeightsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # PyTorch itself answers for its storage types, before it asks here.
        return super().find_class(module, name) if (module, name) in _ALLOWED else _Ignored


def read_weights(path: Path) -> Any:
    restricted = types.ModuleType("restricted_pickle")
    vars(restricted).update(
        Unpickler=_WeightsUnpickler, load=lambda file, **more: _WeightsUnpickler(file, **more).load()
    )
    try:
        # PyTorch would hand a TorchScript archive to its own loader, which runs that archive's code.
        if zipfile.is_zipfile(path) and any(x.endswith("/constants.pkl") for x in zipfile.ZipFile(path).namelist()):
            raise ValueError("it is a TorchScript model")
        with path.open("rb") as file:
            saved = torch.load(file, "cpu", restricted, weights_only=False)
    except Exception as error:
        raise Unsupported(f"{path.name} is no PyTorch checkpoint, or is truncated: {error}") from error
    state = saved.get("state_dict", saved) if isinstance(saved, Mapping) else {}
    weights: Any = OrderedDict((str(name), x) for name, x in state.items() if isinstance(x, torch.Tensor))
    # Some layers convert their weights unless this says that those have today's version.
    weights._metadata = OrderedDict(getattr(state, "_metadata", {}))
    consume_prefix_in_state_dict_if_present(weights, "module.")
    if not weights:
        raise Unsupported(f"{path.name} holds no state_dict")
    return weights
