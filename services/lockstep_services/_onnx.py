"""Keeps the ONNX helpers that engines written for version 0.1.0 import. New engines import `engine_api`."""

from lockstep_services.engine_api import load_with_shapes
from lockstep_services.engine_api.onnx_models import attributes_of, describe_node, failing_node, opset_of

__all__ = ["attributes_of", "describe_node", "failing_node", "load_with_shapes", "opset_of"]
