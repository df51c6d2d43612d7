"""The `build` transform builds a model from its config, and saves it as a program that needs no OpenMMLab library."""

import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, last_line, refusing
from lockstep_services.tools.mmengine.configs import read_config
from lockstep_services.tools.mmpretrain.checkpoints import read_weights

# Only training needs these parts, and they may name what is not installed.
_FOR_TRAINING = ("train_cfg", "init_cfg", "pretrained")


def _types(part: Any) -> Iterator[str]:
    if isinstance(part, Mapping) and "type" in part:
        yield str(getattr(part["type"], "__name__", part["type"])).rpartition(".")[2]
    for inner in part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ():
        yield from _types(inner)


def _compiled_operators() -> set[str]:
    """Reads the names from mmcv's source, since mmcv.ops cannot be imported without its extension."""
    found = importlib.util.find_spec("mmcv")
    assert found
    assert found.origin
    source = "".join(path.read_text(encoding="utf-8") for path in Path(found.origin).with_name("ops").glob("*.py"))
    pattern = r"""^class ([A-Z]\w+)\(|register_module\((?:name=)?['"](\w+)|^def (\w*nms\w*)\("""
    return {"".join(groups) for groups in re.findall(pattern, source, re.MULTILINE)}


def _without_training(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _without_training(inner) for key, inner in part.items() if key not in _FOR_TRAINING or not inner}
    return type(part)(map(_without_training, part)) if isinstance(part, list | tuple) else part


def _import_custom_modules(config: Any, path: Path) -> None:
    """Runs the modules that register the user's own layers. They lie beside the config, or above it."""
    from mmengine.utils import import_modules_from_strings

    if given := config.get("custom_imports"):
        sys.path[:0] = [str(folder) for folder in path.parents if folder.is_relative_to(Path.cwd())]
        try:
            import_modules_from_strings(**given)
        except Exception as error:
            cause = last_line(error.__context__ or error)
            raise Unsupported(
                f"its custom_imports fail: {cause}. Put them beside the config, or in a folder above it"
            ) from error


def _built(config: Any, path: Path) -> Any:
    from mmengine.registry import init_default_scope
    from mmpretrain.registry import MODELS

    if "model" not in config:
        raise Unsupported("it has no `model`: is it a deploy config?")
    described = _without_training(config.to_dict()["model"])
    if compiled := sorted(_compiled_operators().intersection(_types(described))):
        raise Unsupported(f"it needs mmcv's compiled operator {', '.join(compiled)}, which only mmcv itself can run")
    if (scope := config.get("default_scope") or "mmpretrain") not in ("mmpretrain", "mmcls"):
        raise Unsupported(f"it is a model of {scope}, and Lockstep builds only mmpretrain's: export it with MMDeploy")
    init_default_scope("mmpretrain")
    _import_custom_modules(config, path)
    torch.manual_seed(0)
    with refusing("mmpretrain cannot build it"):
        return MODELS.build(described).eval()


def _load(model: Any, path: Path) -> None:
    weights = read_weights(path)
    with refusing(f"{path.name} does not fit the config"):
        missing, unexpected = model.load_state_dict(weights, strict=False)
    # A checkpoint may keep a moving average of the weights, and the normalisation, beside the model's own.
    unexpected = [name for name in unexpected if not name.startswith(("ema_", "data_preprocessor."))]
    if missing or unexpected:
        fault = (
            f"lacks {', '.join(missing[:3])}" if missing else f"has {', '.join(unexpected[:3])}, which the model lacks"
        )
        raise Unsupported(f"{path.name} {fault}")


class _Classifier(torch.nn.Module):
    """Gives the head's raw result for images that are normalised already."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Any) -> Any:
        result = self.model(image, mode="tensor")
        return {"logits": result} if isinstance(result, torch.Tensor) else result


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    torch.set_grad_enabled(False)
    job.progress("building the model")
    model = _built(read_config(job), job.source)
    if weights := job.settings.get("weights"):
        _load(model, job.source.parent / weights)
    # A size of 1 would be taken for a constant.
    example, path = torch.zeros(2, *json.loads(job.options["shape"])), job.folder / "model.pt2"
    with refusing(f"it does not run on images of {'x'.join(map(str, example.shape[1:]))}"):
        model(example, mode="tensor")
    job.progress("exporting")
    with refusing("PyTorch cannot export it"):
        program = torch.export.export(
            _Classifier(model).eval(), (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )
        torch.export.save(program, path)
    return "pt2", [path]
