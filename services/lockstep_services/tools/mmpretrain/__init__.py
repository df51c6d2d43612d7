"""This tool builds OpenMMLab's models from their configs."""
