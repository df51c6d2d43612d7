"""Runs many tiny graphs as one model, since starting an engine takes far longer than running one of them."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from lockstep._base.errors import BackendFailure
from lockstep._check.pairs import Answer
from lockstep._engines.backends import Backend
from lockstep._onnx.model import load_model, load_whole
from lockstep._runtime.client import Client
from lockstep._runtime.session import Session
from lockstep._workload.workload import Workload
from lockstep_common.host import describe_host
from lockstep_proto._tensors import Tensors

Outcome = list[Answer] | BackendFailure


def _save_joined(workloads: Sequence[Workload], path: Path) -> None:
    joined, *others = (
        onnx.compose.add_prefix(load_whole(workload.model), f"g{index}_") for index, workload in enumerate(workloads)
    )
    for model in others:
        joined.graph.MergeFrom(model.graph)
    onnx.save(joined, path)


def _run(client: Client, backend: Backend, workloads: Sequence[Workload], path: Path) -> list[list[Answer]]:
    _save_joined(workloads, path)
    input_sets: list[Tensors] = [
        {
            f"g{index}_{name}": array
            for index, workload in enumerate(workloads)
            for name, array in workload.input_sets[number % len(workload.input_sets)].items()
        }
        for number in range(max(len(workload.input_sets) for workload in workloads))
    ]
    with Session(client, backend, load_model(path).onnx, input_sets[0], threads=describe_host()["cores"]) as session:
        outputs = [session.infer(inputs) for inputs in input_sets]
    return [
        [
            Answer(number, {name: outputs[number][f"g{index}_{name}"] for name in workload.model.outputs})
            for number in range(len(workload.input_sets))
        ]
        for index, workload in enumerate(workloads)
    ]


def run_joined(client: Client, backend: Backend, workloads: Sequence[Workload], path: Path) -> list[Outcome]:
    """Returns each graph's outputs on its own inputs. A model that fails is halved until the cause is alone."""
    try:
        return [*_run(client, backend, workloads, path)]
    except BackendFailure as failure:
        # An engine that refuses the type of an input would refuse it in every graph.
        types = {one.dtype for workload in workloads for one in workload.model.inputs}
        is_of_type = failure.status == "unsupported" and len(types) == 1 and failure.message.startswith("input ")
        if len(workloads) == 1 or is_of_type:
            return [failure] * len(workloads)
    halves = workloads[: len(workloads) // 2], workloads[len(workloads) // 2 :]
    return [outcome for half in halves for outcome in run_joined(client, backend, half, path)]
