"""Reads a config as the tool mmengine does. Here its bases may lie in mmpretrain's package."""

from lockstep_services.tools.mmengine.configs import transform

__all__ = ["transform"]
