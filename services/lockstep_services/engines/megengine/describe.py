"""Implements the `describe` transform for a dumped graph."""

import difflib
import json
import re
from pathlib import Path

import numpy as np
from megengine.core.ops import custom
from megengine.core.tensor import megbrain_graph as G
from megengine.utils import comp_graph_tools

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, refusing
from lockstep_services.engine_api.signature import Hints, Input, write_signature
from lockstep_services.engines.megengine.executable import named_variables


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    if library := job.options.get("custom-op-lib"):
        with refusing(f"MegEngine cannot load {Path(library).name}"):
            custom.load(str(job.source.parent / library))
    with refusing("it is no MegEngine graph, or is truncated, or needs a custom-op-lib"):
        loaded = G.load_graph(str(job.source))
    outputs, titles = loaded.output_vars_list, {one.id: name for name, one in loaded.output_vars_dict.items()}
    own_names = [titles.get(one.id, one.name) for one in outputs]
    known, picked = named_variables(loaded), json.loads(job.options.get("outputs", "[]"))
    for name in picked:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"its outputs are {', '.join(own_names)}"
            raise Unsupported(f"it has no variable or operator {name!r}: {advice}")
    variables = comp_graph_tools.get_dep_vars(outputs, "Host2DeviceCopy")
    declared = [Input(one.name, np.dtype(one.dtype).name, [*one.shape], [*one.shape]) for one in variables]
    if job.options.get("stands_in"):
        # A graph keeps its inputs in no order, but MegEngine and Lockstep both number their names.
        declared.sort(key=lambda one: int(match[1]) if (match := re.fullmatch(r"(?:arg_|input)(\d+)", one.name)) else 0)
    hints = Hints.of(job, [one.name for one in declared])
    inputs = [hints.applied_to(one, is_alone=len(declared) == 1) for one in declared]
    names = picked or own_names
    names = [f"{name}#{index}" if name in names[:index] else name for index, name in enumerate(names)]
    settings = {"inputs": [one.name for one in inputs], "outputs": names, "picked": picked}
    return write_signature(job, inputs, names, [], {key: json.dumps(value) for key, value in settings.items()})
