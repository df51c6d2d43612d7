"""Untuned TVM against ONNX Runtime: `.venv/bin/python benchmarks/schedules.py [CASE...]`, on a machine that is idle.

docs/reference/figures.md holds the results. It exits 1 if a ratio or a compile time is beyond its limit.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

_MOST_COMPILE_S = 60
# Expansion, channels, blocks and stride, as in MobileNetV2.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def save_mobilenet(path: Path) -> str:
    """MobileNetV2's layers, with random weights."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def constant(array: object) -> str:
        weights.append(onnx.numpy_helper.from_array(np.asarray(array, np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def add(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def conv(x: str, channels: int, filters: int, side: int = 1, stride: int = 1, groups: int = 1) -> str:
        kernel = random.standard_normal((filters, channels // groups, side, side))
        operands = constant(kernel / np.sqrt(kernel[0].size)), constant(random.standard_normal(filters) / 4)
        return add("Conv", x, *operands, pads=[side // 2] * 4, strides=[stride] * 2, group=groups)

    def relu6(x: str) -> str:
        return add("Clip", x, constant(0), constant(6))

    x, channels = relu6(conv("image", 3, 32, 3, 2)), 32
    for expansion, filters, blocks, stride in _STAGES:
        for block in range(blocks):
            wide = channels * expansion
            y = relu6(conv(x, channels, wide)) if expansion > 1 else x
            y = conv(relu6(conv(y, wide, wide, 3, 1 if block else stride, wide)), wide, filters)
            x, channels = add("Add", x, y) if block else y, filters
    x = add("Flatten", add("GlobalAveragePool", relu6(conv(x, channels, 1280))))
    x = add("MatMul", x, constant(random.standard_normal((1280, 1000)) / 36))
    image = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", 1000])
    graph = onnx.helper.make_graph(nodes, "mobilenet", [image], [logits], weights)
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)
    return str(path)


def main(wanted: list[str]) -> int:
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "resnet-50": "hf:microsoft/resnet-50",
            "minilm": "hf:Xenova/all-MiniLM-L6-v2",
            "vit-b-16": "hf:google/vit-base-patch16-224",
            "mobilenet": save_mobilenet(Path(folder) / "mobilenet.onnx"),
        }
        for batch in (1, 8):
            for name, model in models.items():
                if wanted and f"{name}:{batch}" not in wanted:
                    continue
                # This option changes nothing without a device, but gives the build a cache entry of its own.
                backends = ["-b", "onnxruntime", "-b", f"tvm:device-timeout={time.time_ns()}"]
                flags = ["--batch-size", str(batch), "--launcher", "local", "--out", folder, "--json"]
                command = [sys.executable, "-m", "lockstep", "run", model, *backends, *flags]
                report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                reference, tvm = report["cases"][0]["results"]
                speed, limit = tvm["vs_reference"], 1.5 if batch == 1 and name != "mobilenet" else 2.0
                is_met = speed["ratio"] <= limit and tvm["compile_s"] <= _MOST_COMPILE_S
                missed |= not is_met
                print(
                    f"{name}:{batch}: {tvm['latency_ms']['median']:.1f} ÷ {reference['latency_ms']['median']:.1f} ms, "
                    f"ratio {speed['ratio']:.2f} ({speed['low']:.2f} to {speed['high']:.2f}), "
                    f"compiled in {tvm['compile_s']:.1f} s{'' if is_met else '  MISSED'}",
                    flush=True,
                )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
