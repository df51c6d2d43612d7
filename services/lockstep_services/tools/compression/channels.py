"""Finds a module's coupled channels with Torch-Pruning's dependency graph, and removes them."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_pruning
from torch import nn

from lockstep_services.engine_api.adapter import refusing
from lockstep_services.tools.compression.rows import Rows, Tensors

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# This limits a layer's input channels, because the matrix of their products grows with the square.
_MAX_CHANNELS_REFITTED = 4096
_MAX_POSITIONS = 4096
_RIDGE = 1e-3


@dataclass(frozen=True)
class Group:
    """Holds channels that must be pruned together, such as both sides of a residual link.

    It is named after one layer.
    """

    name: str
    # Each part must keep as many channels as the others, and lists its own from the least important to the most.
    ranked: Sequence[Sequence[int]]
    # For each layer that mixes these channels, this maps each channel to its indices in that layer's input.
    readers: Mapping[str, Mapping[int, Sequence[int]]]

    @property
    def width(self) -> int:
        return sum(map(len, self.ranked))

    def dropped(self, width: int) -> list[int]:
        return sorted(channel for part in self.ranked for channel in part[: (self.width - width) // len(self.ranked)])


def _trace(model: Any, example: Tensors) -> Any:
    with torch.enable_grad():
        return torch_pruning.DependencyGraph().build_dependency(
            model, example, forward_fn=lambda m, x: [y for y in m(*x) if y.requires_grad], verbose=False
        )


def cut(model: Any, example: Tensors, dropped: Mapping[str, Sequence[int]]) -> Any:
    """Removes channels in place. `dropped` maps each group's name to its output channels."""
    graph = _trace(model, example)
    for name, channels in dropped.items():
        if channels:
            layer = model.get_submodule(name)
            graph.get_pruning_group(layer, graph.get_pruner_of_module(layer).prune_out_channels, [*channels]).prune()
    return model


def _mixes_channels(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, _CONVOLUTIONS) and layer.groups == 1)


def _describe(found: Any, graph: Any, names: Mapping[Any, str]) -> Group | None:
    importance = torch_pruning.importance.GroupMagnitudeImportance()(found)
    width, parts, readers = len(found[0].idxs), 1, defaultdict[str, dict[int, list[int]]](dict)
    for item in found:
        layer = item.dep.target.module
        if isinstance(layer, nn.LayerNorm | nn.MultiheadAttention | nn.RNNBase | nn.Embedding):
            return None
        if isinstance(layer, nn.GroupNorm):
            parts = math.lcm(parts, layer.num_groups)
        elif 1 < getattr(layer, "groups", 1) < getattr(layer, "out_channels", 0):
            parts = math.lcm(parts, layer.groups)
        if _mixes_channels(layer) and graph.is_in_channel_pruning_fn(item.dep.handler):
            for channel, place in zip(item.root_idxs, item.idxs, strict=True):
                readers[names[layer]].setdefault(channel, []).append(place)
    if importance is None or len(importance) != width or width % parts or width < 2 * parts:
        return None
    ranked = [(part[importance[part].argsort(stable=True)]).tolist() for part in torch.arange(width).chunk(parts)]
    return Group(names[found[0].dep.target.module], ranked, dict(readers))


def _trains(model: Any, example: Tensors) -> bool:
    try:
        with torch.no_grad():
            model.train()(*example)
    except Exception:
        return False
    return True


def _can_be_cut(model: Any, example: Tensors, group: Group, found: Any) -> bool:
    """Says whether cutting gives what zeroing the channels gives.

    A reshape into heads, or a size in the code, breaks that.
    """
    channels, silenced = group.dropped(group.width - max(group.width // 4, len(group.ranked))), copy.deepcopy(model)
    layers = [item.dep.target.module for item in found]
    with torch.no_grad():
        for name, places in group.readers.items():
            silenced.get_submodule(name).weight[:, [at for one in channels for at in places.get(one, ())]] = 0
        expected = silenced(*example)
    try:
        outputs = cut(silenced, example, {group.name: channels})(*example)
    except Exception:
        return False
    if not _trains(silenced, example) and _trains(copy.deepcopy(model), example):
        # A branch that only training takes, such as an auxiliary head, reads these channels.
        return False
    # These layers see the channels too, and zeroing does not reach them.
    is_exact = len(group.ranked) == 1 and not any(
        isinstance(layer, nn.GroupNorm) or getattr(layer, "transposed", False) for layer in layers
    )
    return all(
        ours.shape == theirs.shape
        and (not is_exact or (ours.float() - theirs.float()).norm() <= 1e-4 * theirs.float().norm())
        for ours, theirs in zip(outputs, expected, strict=True)
    )


def find_groups(model: Any, example: Tensors) -> list[Group]:
    """Returns the groups that can lose channels, in the model's order."""
    with refusing("Torch-Pruning cannot follow its channels, as when a model shuffles them"):
        graph, names = _trace(model, example), {layer: name for name, layer in model.named_modules()}
        described = [(_describe(found, graph, names), found) for found in graph.get_all_groups()]
    groups = [group for group, found in described if group and _can_be_cut(model, example, group, found)]
    return sorted(groups, key=lambda group: [*names.values()].index(group.name))


class ChannelPruner:
    """Makes narrower copies of a model.

    Given real samples, a layer takes over what it loses: each dropped channel is written, by least squares, as a
    mix of those that stay, and its weights are added to theirs.
    """

    def __init__(self, model: Any, example: Tensors, groups: Sequence[Group], rows: Rows) -> None:
        self._model, self._example, self._groups = model, example, groups
        self._products: dict[str, Any] = {}
        names = {name for group in groups for name in group.readers} if rows.is_real else set()
        hooks = [
            layer.register_forward_pre_hook(lambda layer, inputs, name=name: self._observe(name, layer, inputs[0]))
            for name, layer in model.named_modules()
            if name in names and layer.weight.shape[1] <= _MAX_CHANNELS_REFITTED
        ]
        with torch.no_grad():
            for batch in rows.batches() if hooks else ():
                model(*batch)
        for hook in hooks:
            hook.remove()

    def _observe(self, name: str, layer: Any, x: Any) -> None:
        positions = (x if isinstance(layer, nn.Linear) else x.movedim(1, -1)).reshape(-1, layer.weight.shape[1])
        if len(positions) > _MAX_POSITIONS:
            order = torch.randperm(len(positions), generator=torch.Generator().manual_seed(0))
            positions = positions[order[:_MAX_POSITIONS]]
        self._products[name] = self._products.get(name, 0) + positions.T.double() @ positions.double()

    def dropped(self, widths: Sequence[int]) -> dict[str, list[int]]:
        return {group.name: group.dropped(width) for group, width in zip(self._groups, widths, strict=True)}

    def narrowed(self, widths: Sequence[int], *, refit: bool = True) -> Any:
        model, dropped, lost = copy.deepcopy(self._model), self.dropped(widths), defaultdict[str, set[int]](set)
        for group in self._groups if refit else ():
            for name, places in group.readers.items():
                lost[name].update(at for channel in dropped[group.name] for at in places.get(channel, ()))
        for name, gone in lost.items():
            if gone and name in self._products:
                self._refit(model.get_submodule(name).weight.data, self._products[name], sorted(gone))
        return cut(model, self._example, dropped)

    @staticmethod
    def _refit(weight: Any, products: Any, gone: list[int]) -> None:
        kept = sorted(set(range(len(products))) - set(gone))
        among_kept = products[kept][:, kept]
        ridge = _RIDGE * among_kept.diagonal().mean().clamp(min=1e-30) * torch.eye(len(kept), dtype=products.dtype)
        mix = torch.linalg.solve(among_kept + ridge, products[kept][:, gone])
        if mix.isfinite().all():
            weight[:, kept] += torch.einsum("og...,kg->ok...", weight[:, gone], mix.to(weight.dtype))
