"""Takes what Lockstep needs from MMDeploy's two configs."""

from collections.abc import Sequence
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._data.mm_pipelines import COLOUR_SWITCHES, Config, at, normalising_table, pipeline_key

_ENGINES = {"onnxruntime": "onnxruntime", "pytorch": "pytorch", "torchscript": "pytorch", "tvm": "tvm"}


def engine_of(deploy: Config, path: Path) -> str:
    if not (kind := at(deploy, "backend_config.type")):
        raise UsageError(f"{path} has no backend_config with a type: the deploy config comes first, then the model's")
    if str(kind) not in _ENGINES:
        raise UsageError(f"{path} is for the backend {kind}, which Lockstep lacks; it has {', '.join(_ENGINES)}")
    return _ENGINES[kind]


def image_size(deploy: Config) -> list[int] | None:
    """Returns the height and the width, which the config has the other way round."""
    shape = at(deploy, "ir_config.input_shape") or at(deploy, "onnx_config.input_shape")
    return shape[::-1] if isinstance(shape, list) else None


def check_overrides(model: Config, overrides: Sequence[str], *, builds_model: bool) -> None:
    """Refuses a key that Lockstep does not read, since the user would believe that it had been applied."""
    table_key, table = normalising_table(model)
    switches = [name for name in COLOUR_SWITCHES if table.get(name)] or COLOUR_SWITCHES
    read = [f"{table_key or 'model.data_preprocessor'}.{name}" for name in ("mean", "std", *switches)]
    read += [pipeline_key(model), *(f"model.{part}" for part in ("backbone", "neck", "head") if builds_model)]
    for key in (override.partition("=")[0] for override in overrides):
        if not any(f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.") for one in read):
            same = [one for one in read if one.rpartition(".")[2] == key.rpartition(".")[2]]
            advice = f"did you mean {same[0]}?" if same else f"only these keys are read: {', '.join(read)}"
            raise UsageError(f"--cfg-options {key} changes nothing in this run: {advice}")
