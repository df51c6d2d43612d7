"""Translates the short-time Fourier transform."""

import torch

from lockstep_services.engines.pytorch.node import Node, Tensor, operator


@operator("STFT")
def _stft(node: Node) -> Tensor:
    signal = node[0]
    # Exporters often leave out the last axis of a real signal.
    if signal.ndim == 3:
        signal = torch.view_as_complex(signal.contiguous()) if signal.shape[2] == 2 else signal[..., 0]
    window = node.optional(2)
    length = node.scalar(3) or node[2].shape[0]
    frames = signal.unfold(1, length, node.scalar(1))
    transform = torch.fft.rfft if node.attribute("onesided", 1) else torch.fft.fft
    return torch.view_as_real(transform(frames if window is None else frames * window))
