"""These modules prune, quantize and distill models in PyTorch."""
