"""Starts a service. The launchers and `lockstep serve` call this, so users need not."""

import argparse
import contextlib
import ipaddress
import os
import shutil
import sys
import tempfile
from pathlib import Path

from lockstep_common.manifest import read_manifest
from lockstep_services.server.environment import worker_variables
from lockstep_services.server.settings import Settings
from lockstep_services.server.templates import Templates


def main() -> None:
    parser = argparse.ArgumentParser(prog="lockstep_services")
    parser.add_argument("--engine", type=Path, required=True, help="the engine's folder")
    parser.add_argument("--name", help="the engine's name; by default that of its folder")
    parser.add_argument("--python", required=True, help="the interpreter of the engine's environment")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, help="an empty folder, removed on exit")
    parser.add_argument("--address", default="127.0.0.1:0")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--one-lease", action="store_true", help="it has one client, whose lease does not expire")
    parser.add_argument("--kept", action="store_true", help="that client comes back, and finds the engine imported")
    parser.add_argument("--tied", action="store_true", help="exit when standard input ends, as when its parent dies")
    parser.add_argument("--in-container", action="store_true", help="whoever publishes the port decides who reaches it")
    parser.add_argument("--preload", type=int, metavar="THREADS", help="import the engine now, for this many threads")
    parser.add_argument("--cpus", help="stay on these CPUs, as in 0,2")
    arguments = parser.parse_args()
    if arguments.cpus:
        os.sched_setaffinity(0, map(int, arguments.cpus.split(",")))
    # These are removed so that workers, which run models, do not inherit them.
    token, key, certificate = (
        os.environ.pop(f"LOCKSTEP_{name}", "") for name in ("TOKEN", "SERVICE_KEY", "SERVICE_CERT")
    )
    tls = (key.encode(), certificate.encode()) if key else None
    if not token:
        sys.exit("a model can hold code, so a service needs a token: set LOCKSTEP_TOKEN")
    is_loopback = ipaddress.ip_address(arguments.address.rpartition(":")[0].strip("[]")).is_loopback
    if not (is_loopback or tls or arguments.in_container):
        sys.exit(f"will not listen on {arguments.address} without TLS")
    try:
        engine = read_manifest(arguments.engine, arguments.name or arguments.engine.name)
    except ValueError as error:
        sys.exit(str(error))
    settings = Settings(
        engine=engine,
        python=arguments.python,
        cache=arguments.cache,
        scratch=arguments.scratch or Path(tempfile.mkdtemp(prefix="lockstep-")),
        options=dict(option.split("=", 1) for option in arguments.option),
        environment=worker_variables(engine.variables, in_container=arguments.in_container),
        reads_paths=arguments.one_lease and not arguments.in_container,
        is_kept=arguments.kept,
    )
    templates = Templates(settings)
    try:
        # Describe reports a Python that does not run.
        with contextlib.suppress(OSError):
            if arguments.preload:
                templates.preload(arguments.preload)
        # gRPC is imported late, so that the engine's import need not wait for it.
        from lockstep_services.server.serving import serve

        serve(settings, templates, arguments.address, token, tls, one_lease=arguments.one_lease, tied=arguments.tied)
    finally:
        templates.end()
        shutil.rmtree(settings.scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
