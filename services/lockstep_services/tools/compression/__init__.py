"""Pruning, quantization and distillation, in PyTorch."""
