"""Builds an environment from a recipe, always on the host.

An image gets a copy of the result. So a build needs no network inside Docker, and the index's address, its
credentials and its certificate authority never come near an image.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from lockstep._base.cache import build_once, cache_root
from lockstep._base.progress import Progress
from lockstep._runtime.environments.indexes import run_conda, uv_pip, wheel_platform
from lockstep._runtime.environments.recipe import Recipe


def install_wheels(pins: Sequence[str], library: Path, wheels: str | None, purpose: str) -> None:
    """Installs the pinned wheels into `library`, which is an environment's lib/python3.N. `wheels` is uv's platform."""
    platform = [f"--python-platform={wheels}"] if wheels else []
    python = [f"--python={sys.executable}", f"--python-version={library.name.removeprefix('python')}"]
    uv_pip("install", "--no-deps", *platform, *python, f"--target={library / 'site-packages'}", *pins, purpose=purpose)


def install(recipe: Recipe, folder: Path, path_in_image: str | None = None) -> None:
    purpose = f"install {recipe.name}"
    order = {"specs": recipe.conda, "platform": recipe.platform, "folder": str(folder), "final_prefix": path_in_image}
    run_conda("install", purpose, **order)
    library = next(path for path in (folder / "lib").glob("python3.*") if path.is_dir() and not path.is_symlink())
    # uv knows a wheel that it has unpacked by its path and time, which a rebuilt one may share.
    own = [f"--refresh-package={recipe.wheel.name}", str(recipe.wheel.path.absolute())] if recipe.wheel else []
    wheels = wheel_platform(recipe.platform) if path_in_image else None
    install_wheels([*recipe.pip, *own], library, wheels, purpose)


def environment_folder(recipe: Recipe) -> Path:
    return cache_root() / "environments" / recipe.key


def local_python(recipe: Recipe, progress: Progress) -> Path:
    def build(folder: Path) -> None:
        with progress.step(f"Setting up {recipe.name} (first use)"):
            install(recipe, folder)

    return build_once(environment_folder(recipe), build) / "bin" / "python"
