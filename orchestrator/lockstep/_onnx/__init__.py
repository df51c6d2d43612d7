"""Reads ONNX files, and answers questions about their graphs."""
