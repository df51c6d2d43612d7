"""Keeps tensors away from the operators that MegEngine's nchw88 pass gets wrong.

The pass puts the result of a convolution into blocks of 8 channels, and converts it back before each operator that it
knows to need that. It overlooks some operators, and it takes any tensor of rank 5 for a blocked image. One such node
would cost the whole graph its layout.
"""

from collections.abc import Sequence

from lockstep_services.engines.megengine.node import Tensor

BLOCK = 8


def unblocked(x: Tensor) -> Tensor:
    """Returns an image in the plain layout. The pass converts it before a reshape, which is otherwise free."""
    return x.reshape(x.shape) if x.ndim == 4 else x


def aligned(operands: Sequence[Tensor]) -> list[Tensor]:
    """Returns the operands of a pointwise operator in a form that the pass leaves right."""
    if max(x.ndim for x in operands) == 5:
        return [x.reshape((1,) * (5 - x.ndim) + tuple(x.shape)) if x.ndim else x for x in operands]
    # The pass pads such channels, and does so twice for the addend of a convolution.
    images = [x for x in operands if x.ndim == 4 and x.shape[1] % BLOCK and max(x.shape[2:]) > 1]
    return [*map(unblocked, operands)] if len(images) > 1 else [*operands]
