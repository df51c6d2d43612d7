"""Keeps OpenVINO from sending usage events."""

import sys

# Older releases of this package ignore the variable that opts out, and a worker's own HOME hides the user's choice.
# Where it cannot be imported, OpenVINO uses a stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
