"""Finds a sequence's padding in an output. Engines may compute anything there, since no one reads it."""

import numpy as np

from lockstep._onnx.graph import Graph
from lockstep_proto._tensors import Array, Tensors

_USUAL_NAMES = ("attention_mask", "input_mask", "attn_mask")


def _is_sequence_mask(name: str, mask: Array, inputs: Tensors) -> bool:
    """Says whether an input is 1 for tokens and 0 for padding. Masks that are named for padding are the other way."""
    name = name.lower()
    if "mask" not in name or "pad" in name or mask.ndim != 2 or not mask.size or not np.isin(mask, (0, 1)).all():
        return False
    if "decoder" not in name and any("decoder" in other.lower() for other in inputs):
        return False  # It is the encoder's, and the outputs run along the decoder's tokens.
    others = (one for one in inputs.values() if one is not mask)
    has_tokens = any(one.shape == mask.shape and one.dtype.kind in "iu" for one in others)
    is_one_run = (np.diff(mask.astype(np.int8), axis=1) != 0).sum(1).max() <= 1 and mask.any(1).all()
    return bool(is_one_run) and (has_tokens or any(part in name for part in _USUAL_NAMES))


def _runs_along(graph: Graph, output: str, array: Array, name: str, mask: Array) -> bool:
    """Says whether an output's second axis is the mask's. One of another meaning may have the same length."""
    if array.shape[:2] != mask.shape:
        return False
    own, masks = (next(iter(graph.dimensions(one)[1:]), "") for one in (output, name))
    are_named = all(isinstance(size, str) and size and not size.startswith("unk__") for size in (own, masks))
    if (isinstance(masks, str) and isinstance(own, int)) or (are_named and own != masks):
        return False
    return array.ndim == 3 or (array.ndim == 2 and isinstance(own, str) and own == masks != "")


def without_padding(graph: Graph, inputs: Tensors, output: str, array: Array) -> Array:
    """Returns the array with zeros for its padding, or the array itself if it has none."""
    masks = [
        mask
        for name, mask in inputs.items()
        if _runs_along(graph, output, array, name, mask) and _is_sequence_mask(name, mask, inputs)
    ]
    # Where two masks fit, only what both call padding is left out.
    if not masks or (kept := np.any(masks, 0)).all():
        return array
    return np.where(kept.reshape(kept.shape + (1,) * (array.ndim - 2)), array, array.dtype.type(0))
