"""Implements the `trace` transform, which exports a module with the tensors between its submodules as outputs.

It also saves the values that the module itself gives those tensors, and says whose code computed each.
"""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, refusing
from lockstep_services.engines.pytorch.native import Model, named_tensors
from lockstep_services.engines.pytorch.onnx_export import export_onnx

_MOST_BYTES = 1 << 30


class _Watcher:
    """Lists every float tensor that goes into a submodule or comes out of one."""

    def __init__(self, root: Any) -> None:
        # Each tensor comes with the module that was running when it was seen, with a copy, and with what marks it.
        self.seen: list[tuple[str, Any, tuple[Any, int]]] = []
        self._running: list[str] = []
        for path, module in root.named_modules():
            kind = type(module).__name__
            title = f"submodule {path!r} ({kind})" if path else f"the top module ({kind})"
            module.register_forward_pre_hook(lambda _, *given, title=title: self._enter(title, given), with_kwargs=True)
            module.register_forward_hook(lambda _, __, result: self._leave(result))

    def _keep(self, values: Any) -> None:
        for tensor in named_tensors(values).values() if self._running else ():
            if tensor.is_floating_point():
                self.seen.append((self._running[-1], tensor.clone(), (tensor, tensor._version)))

    def _enter(self, title: str, given: Any) -> None:
        self._keep(given)
        self._running.append(title)

    def _leave(self, result: Any) -> None:
        self._keep(result)
        self._running.pop()

    def distinct(self) -> list[int]:
        """Returns the position at which each tensor is first seen, as far as they fit in memory."""
        firsts = {(id(tensor), version): at for at, (_, _, (tensor, version)) in reversed([*enumerate(self.seen)])}
        positions = sorted(firsts.values())
        totals = np.cumsum([self.seen[at][1].nbytes for at in positions])
        return [at for at, total in zip(positions, totals, strict=True) if total <= _MOST_BYTES]


class _Showing(torch.nn.Module):
    def __init__(self, model: Model, watcher: _Watcher, positions: Collection[int]) -> None:
        super().__init__()
        self.model = model
        # The watcher stays out of the module's attributes, which the exporter would take for its state.
        self._shown: Callable[[], list[Any]] = lambda: [watcher.seen[at][1] for at in positions]
        self._forget: Callable[[], None] = watcher.seen.clear

    def forward(self, *tensors: Any) -> Any:
        self._forget()
        self.model(*tensors)
        return tuple(self._shown())


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    if job.format not in ("factory", "huggingface"):
        raise Unsupported("its submodules cannot be watched")
    torch.set_grad_enabled(False)
    with refusing("PyTorch cannot load it"):
        model = Model(job.source, job.format, job.settings)
    given = np.load(job.source.with_name(job.options["inputs"]))
    inputs = {name: torch.tensor(given[name]) for name in json.loads(job.settings["inputs"])}
    watcher = _Watcher(model.inner)
    model(*(one.clone() for one in inputs.values()))
    kept = {f"lockstep_{at}": watcher.seen[at] for at in watcher.distinct()}
    np.savez(job.folder / "values.npz", **{name: tensor.numpy() for name, (_, tensor, _) in kept.items()})
    (job.folder / "owners.json").write_text(json.dumps({name: one[0] for name, one in kept.items()}), encoding="utf-8")
    showing = _Showing(model, watcher, watcher.distinct())
    job.progress("exporting to ONNX")
    with refusing("PyTorch cannot export it with its inner tensors"):
        dims = {name: [*one.shape] for name, one in inputs.items()}
        export_onnx(showing, tuple(inputs.values()), dims, [*kept], job.folder / "model.onnx")
    return "onnx", sorted(job.folder.iterdir(), key=lambda path: path.name != "model.onnx")
