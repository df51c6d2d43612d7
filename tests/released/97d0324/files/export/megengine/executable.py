"""Optimises, compiles and runs a dumped graph."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import megengine
from megengine.core._imperative_rt.core2 import _clear_algorithm_cache
from megengine.core.ops.builtin import Convolution
from megengine.core.tensor import megbrain_graph as G
from megengine.utils import comp_graph_tools

# This file goes into exports as it is, so it imports nothing of Lockstep's.
Array = Any

# optimize_for_inference takes each of these as enable_NAME.
REWRITES = (
    "nchw88", "nchw44", "nchw44-dot", "nchw4", "nchw32", "chwn4", "hwcd4", "io16xc32", "ioc16",
    "fuse-conv-bias-nonlinearity", "fuse-conv-bias-with-z",
)  # fmt: skip


def named_variables(loaded: Any) -> dict[str, Any]:
    """Returns every variable of a graph, under its operator's name, its own, and the one it was dumped with."""
    variables = [*comp_graph_tools.get_dep_vars(loaded.output_vars_list), *loaded.output_vars_list]
    return (
        {one.owner.name: one for one in variables}
        | {one.name: one for one in variables}
        | dict(loaded.output_vars_dict)
    )


def open_graph(
    graph_file: Path, outputs: slice | Sequence[str], optimisations: Collection[str] = ()
) -> tuple[Any, Any]:
    """Returns the graph and its output variables."""
    with graph_file.open("rb") as file:
        loaded = G.load_graph(file)
    if isinstance(outputs, slice):
        variables = loaded.output_vars_list[outputs]
    else:
        variables = [named_variables(loaded)[name] for name in outputs]
    if "optimize-for-inference" in optimisations:
        enabled = {f"enable_{name.replace('-', '_')}": True for name in REWRITES if name in optimisations}
        variables = G._unwrap(G.optimize_for_inference(variables, **enabled)[0])
    return loaded.graph, variables


class Executable:
    """Holds a compiled graph with its inputs and outputs."""

    def __init__(
        self,
        graph_file: Path,
        outputs: slice | Sequence[str],
        optimisations: Collection[str] = (),
        *,
        embedded: Mapping[str, Array] | None = None,
        profiling: bool = False,
    ) -> None:
        """Compiles the graph. The inputs in `embedded` become part of it."""
        graph, variables = open_graph(graph_file, outputs, optimisations)
        graph.options.var_sanity_check_first_run = False
        if "no-graph-opt" in optimisations:
            graph.options.graph_opt_level = 0
        if "weight-preprocess" in optimisations:
            graph.enable_weight_preprocess()
        if "fast-run" in optimisations or "reproducible" in optimisations:
            # MegEngine would otherwise keep the algorithms that an earlier graph in this process was given.
            _clear_algorithm_cache()
            kinds = Convolution.Strategy
            profile = kinds.PROFILE if "naive-algorithms" in optimisations else kinds.PROFILE | kinds.OPTIMIZED
            strategy = profile if "fast-run" in optimisations else kinds.HEURISTIC
            G.modify_opr_algo_strategy_inplace(
                variables, strategy | kinds.REPRODUCIBLE if "reproducible" in optimisations else strategy
            )
        if embedded is None:
            variables, self._input_nodes = comp_graph_tools.convert_inputs(variables)
        else:
            inputs = comp_graph_tools.get_dep_vars(variables, "Host2DeviceCopy")
            variables, _ = comp_graph_tools.embed_inputs(variables, [embedded[one.name] for one in inputs], inputs)
            self._input_nodes = {}
        self.variables = variables
        self._output_nodes = [G.OutputNode(variable) for variable in variables]
        self.profiler: Any = comp_graph_tools.GraphProfiler(graph) if profiling else None
        self.function = graph.compile([node.outputs[0] for node in self._output_nodes])
        self._feeds: list[tuple[G.InputNode, object]] = []
        self._results: list[megengine.Tensor] = []

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._feeds = [
            (node, megengine.Tensor(inputs[name], device=node.device)._dev_tensor())
            for name, node in self._input_nodes.items()
        ]
        megengine._full_sync()

    def run(self) -> None:
        for node, value in self._feeds:
            node.set_value(value)
        self.function.execute()
        self.function.wait()
        self._results = [node.get_value() for node in self._output_nodes]

    def outputs(self) -> list[Array]:
        return [result.numpy().copy() for result in self._results]

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        self.load(inputs)
        self.run()
        return self.outputs()
