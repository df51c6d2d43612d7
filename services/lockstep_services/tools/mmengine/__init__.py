"""This tool reads OpenMMLab's configs."""
