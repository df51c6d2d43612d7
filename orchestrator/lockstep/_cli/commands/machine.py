"""Declares the commands that concern this machine's engines and cache."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lockstep._cli.flags import JsonFlag, with_options
from lockstep._config.specs import Request


@with_options("launcher")
def serve(
    backend: Annotated[str, Argument(metavar="BACKEND", help="Such as tvm or megengine:stock.")],
    request: Request,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 for any that is free.")] = 50051,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs LOCKSTEP_TOKEN and TLS.")
    ] = "127.0.0.1",
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The service's certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Use the environment that --device cuda needs.")] = False,
) -> int:
    """Keep one backend's service running, for `-b grpc://...` and other clients."""
    from lockstep._workflows.serve import serve_until_stopped

    return serve_until_stopped(backend, host, port, (tls_cert, tls_key), request.settings.launcher, gpu)


@with_options("launcher")
def backends(
    request: Request,
    build: Annotated[
        bool, Option("--build", help="Set up the default engines now, and tag the images `latest`.")
    ] = False,
    json: JsonFlag = False,
) -> int:
    """List the engines, with their versions and options."""
    from lockstep._cli.backends import list_backends

    return list_backends(build, request.settings.launcher, json)


def doctor() -> int:
    """Check what this machine can run, and what would spoil its timings."""
    from lockstep._cli.doctor import show_findings

    return show_findings()


def clean(
    everything: Annotated[
        bool, Option("--all", help="Also remove environments, images and downloaded packages.")
    ] = False,
    launcher: Annotated[
        Literal["docker", "local"] | None, Option(help="Remove only what this launcher has made.")
    ] = None,
) -> int:
    """Remove compiled code and exported models from the cache. Reports are never touched."""
    from lockstep._workflows.clean import clean_up

    print("\n".join(clean_up(everything, launcher)) or "There was nothing to remove.")
    return 0
