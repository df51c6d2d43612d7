"""Makes an engine's environment out of a user's own image, in which `python3` imports the engine."""

import json
from pathlib import Path, PurePosixPath

import docker
from docker.errors import DockerException

from lockstep._base.errors import BackendFailure
from lockstep._runtime.environments.indexes import wheel_platform
from lockstep._runtime.environments.installing import install_wheels
from lockstep_common.manifest import EngineManifest

_PROBE_SCRIPT = (
    "import json, os, sys; print(json.dumps([os.path.realpath(sys.executable), sys.version_info[1], sys.path[1:]]))"
)


def _ask_python(client: docker.DockerClient, image: str, name: str) -> tuple[str, int, list[str]]:
    try:
        answer = client.containers.run(
            image,
            ["-c", _PROBE_SCRIPT],
            entrypoint="python3",
            remove=True,
            network_disabled=True,
            read_only=True,
            cap_drop=["ALL"],
            use_config_proxy=False,
        )
        executable, minor, folders = json.loads(answer.splitlines()[-1])
    except (DockerException, ValueError, IndexError) as error:
        raise BackendFailure("unavailable", f"the image {name} does not run `python3`", str(error)) from error
    if minor < 10:
        raise BackendFailure("unavailable", f"the image {name} has Python 3.{minor}, and Lockstep needs 3.10 or later")
    return executable, minor, folders


def lay_out_environment(
    client: docker.DockerClient, image: str, name: str, engine: EngineManifest, platform: str, folder: Path
) -> None:
    """Writes a virtual environment that holds the fixed converter, and sees the image's own packages behind it."""
    executable, minor, folders = _ask_python(client, image, name)
    library = folder / "lib" / f"python3.{minor}"
    (library / "site-packages").mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "bin" / "python").symlink_to(executable)
    (folder / "pyvenv.cfg").write_text(f"home = {PurePosixPath(executable).parent}\n", encoding="utf-8")
    # They are added as site folders, so that editable installs in them work.
    lines = [f"import site; site.addsitedir({path!a})\n" for path in folders]
    (library / "site-packages" / "image.pth").write_text("".join(lines), encoding="utf-8")
    if engine.untested.pip:
        install_wheels(engine.untested.pip, library, wheel_platform(platform), f"install the converter for {name}")
