"""Reads OpenMMLab's configs."""
