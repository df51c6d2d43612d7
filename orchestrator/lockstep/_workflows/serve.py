"""Keeps one backend's service running for other clients."""

import contextlib
import ipaddress
import secrets
import socket
import ssl
from dataclasses import replace
from pathlib import Path

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._base.text_files import read_text
from lockstep._engines.backends import parse_backend
from lockstep._runtime.client import Client
from lockstep._runtime.endpoints import Endpoint
from lockstep._runtime.launchers.choice import choose_launcher
from lockstep._runtime.launchers.listening import ListenSettings, token_setting
from lockstep_common.gpus import gpus


def _tls(certificate: Path | None, key: Path | None) -> tuple[str, str] | None:
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise UsageError("--tls-cert and --tls-key go together")
    texts = read_text(certificate, "the certificate"), read_text(key, "the key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise UsageError(f"{certificate} and {key} are no PEM certificate with its own unencrypted key") from error
    return texts


def _listening(host: str, port: int, certificate: Path | None, key: Path | None) -> ListenSettings:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        raise UsageError(f"--host is an IP address of this machine, or 0.0.0.0 for all, not {host!r}") from None
    found = ListenSettings(str(address), port, token_setting(), _tls(certificate, key))
    needed = {"LOCKSTEP_TOKEN": found.token, "--tls-cert with --tls-key": found.tls}
    lacking = [name for name, value in needed.items() if not value]
    if lacking and not address.is_loopback:
        raise UsageError(f"a model can hold code, so listening on {host} needs {' and '.join(lacking)}")
    return found


def _await_handshake(endpoint: Endpoint) -> None:
    """Waits for TLS without verifying it, since our certificate names the address that others use."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, _, port = endpoint.address.partition("://")[2].rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
    while not (ended := endpoint.how_it_ended(0.05)):
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 3) as plain:
            return context.wrap_socket(plain).close()
    raise ended


def serve_until_stopped(
    text: str, host: str, port: int, tls: tuple[Path | None, Path | None], launcher_name: str | None, gpu: bool
) -> int:
    backend, progress = replace(parse_backend(text), gpu=gpu), Progress()
    if gpu and not gpus():
        raise BackendFailure("unavailable", "there is no NVIDIA GPU here")
    if not backend.engine or backend.model or backend.records or backend.files:
        raise UsageError("serve takes an engine with its options, but no address, model, tuning or file")
    listening = _listening(host, port, *tls)
    launcher = choose_launcher(launcher_name or ("local" if backend.needs_host else None), progress)
    if not listening.token:  # Every local user and container can reach a port on loopback.
        listening = replace(listening, token=secrets.token_urlsafe())
        progress.say(f"Clients need LOCKSTEP_TOKEN={listening.token}")
    options = [f"--option={name}={value}" for name, value in backend.options.items()]
    endpoint = launcher.start(backend, launcher.build(backend), options, listening)
    try:
        if listening.tls:
            _await_handshake(endpoint)
        with contextlib.closing(Client(endpoint, timeout_s=0)) as client:
            version = backend.version if listening.tls else client.describe().version
        print(f"{backend.engine.name} {version} is listening on {endpoint.address}", flush=True)
        while not (ended := endpoint.how_it_ended(3600)):
            pass
        raise ended
    finally:
        endpoint.stop()
