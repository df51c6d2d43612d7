"""Empties the cache. It removes what Lockstep has made by name, since the cache's folder may be one that holds more."""

import shutil

from docker.errors import APIError, NotFound

from lockstep._base.cache import CONTAINER_ENVIRONMENTS, cache_root
from lockstep._base.errors import BackendFailure
from lockstep._runtime.environments.images import LABEL
from lockstep._runtime.launchers.containers import cache_volume, connect


def _clean_folders(everything: bool, launcher: str | None) -> list[str]:
    names = [] if launcher else ["models", "templates", *(["packages", "recipes"] if everything else [])]
    if launcher != "docker":
        names += ["engines", *(["environments"] if everything else [])]
    if launcher != "local":
        names += ["staging", *([CONTAINER_ENVIRONMENTS] if everything else [])]
    folders = [cache_root() / name for name in names if (cache_root() / name).is_dir()]
    for folder in folders:
        shutil.rmtree(folder)
    return [f"Removed {folder}" for folder in folders]


def _clean_docker(everything: bool) -> list[str]:
    try:
        client = connect()
    except BackendFailure:
        return []
    lines = []
    try:
        client.volumes.get(cache_volume()).remove()
        lines.append(f"Removed the volume {cache_volume()}")
    except NotFound:
        pass
    except APIError:
        lines.append(f"Kept the volume {cache_volume()}, which is in use")
    images = client.images.list(filters={"label": f"{LABEL}=image"}) if everything else []
    # The newest goes first, since each layer's image holds on to the one below.
    for image in sorted(images, key=lambda image: str(image.attrs["Created"]), reverse=True):
        for tag in (tag for tag in image.tags if tag.startswith("lockstep-")):
            try:
                client.images.remove(tag)
                lines.append(f"Removed the image {tag}")
            except APIError:
                lines.append(f"Kept the image {tag}, which is in use")
    return lines


def clean_up(everything: bool, launcher: str | None) -> list[str]:
    """Returns a line for each thing that was removed or kept."""
    return _clean_folders(everything, launcher) + (_clean_docker(everything) if launcher != "local" else [])
