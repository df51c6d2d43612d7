"""Runs ONNX's own node tests through the services."""
