"""Runs ONNX Runtime with a fault planted in chosen nodes."""

import ctypes
import os
import signal
import time

import numpy as np
import onnx
import onnxruntime

from lockstep_services.engine_api import Build, Runner, Unsupported, refusing

# This holds what earlier models have left behind in this process.
traces = set()


def _raise(error):
    raise error


FAILURES = {
    "segfault": lambda: ctypes.string_at(0),
    "kill-service": lambda: os.kill(os.getppid(), signal.SIGKILL),
    "hang": lambda: time.sleep(3600),
    "raise": lambda: _raise(RuntimeError("planted")),
    "refuse": lambda: _raise(Unsupported("planted")),
    "spoil-later": lambda: traces.add("spoil"),
    "refuse-from-now": lambda: traces.add("refuse"),
}


def _targets(graph, options):
    nodes, outputs = {node.name: node for node in graph.node}, {value.name for value in graph.output}
    if "after" in options and (options["after"] not in nodes or nodes[options["after"]].output[0] in outputs):
        return []
    if "beside" in options and options["beside"] not in nodes:
        return []
    names = set(filter(None, options.get("node", "").split("+")))
    return [node for node in graph.node if {node.name, node.op_type} & names]


def _scale(graph, node, factor):
    name, position = node.output[0], list(graph.node).index(node)
    node.output[0] = f"{name}/sound"
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), f"{name}/factor"))
    graph.node.insert(position + 1, onnx.helper.make_node("Mul", [node.output[0], f"{name}/factor"], [name]))


class Planted(Runner):
    def __init__(self, job):
        self.build = Build(dict(job.options), converter=job.options.get("importer", ""))
        self.is_spoilt = "spoil" in traces
        model, fault = onnx.load(job.model), job.options.get("fault", "1.5")
        if any(node.op_type == job.options.get("refuses") for node in model.graph.node):
            raise Unsupported(f"it has no {job.options['refuses']}")
        if len(model.graph.output) >= float(job.options.get("crashes-with", "inf")):
            FAILURES["segfault"]()
        is_slow = onnxruntime.__version__ in job.options.get("slow-in", onnxruntime.__version__).split("+")
        delayed = _targets(model.graph, {"node": job.options.get("slow", "")}) if is_slow else []
        self.delay_s = len(delayed) * int(job.options.get("slow-us", 0)) / 1e6
        for node in _targets(model.graph, job.options):
            FAILURES[fault]() if fault in FAILURES else _scale(model.graph, node, float(fault))
        if "slightly" in job.options:
            for node in _targets(model.graph, {"node": job.options["slightly"]}):
                _scale(model.graph, node, 1.0000001)
        if "refuse" in traces:
            raise Unsupported("planted, and for good")
        with refusing("ONNX Runtime refuses the model"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = job.threads
            self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def load(self, inputs):
        self.inputs = dict(inputs)

    def run(self):
        self.results = self.session.run(None, self.inputs)
        until = time.perf_counter() + self.delay_s
        while time.perf_counter() < until:
            pass

    def outputs(self):
        results = [value + 1 for value in self.results] if self.is_spoilt else self.results
        return {spec.name: value for spec, value in zip(self.session.get_outputs(), results, strict=True)}


def prepare(job):
    return Planted(job)
