"""Describes where a service is, opens the channel to it, and explains why it may not answer."""

import os
import re
from pathlib import Path
from typing import Protocol

import grpc

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.text_files import read_text

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 20),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", 256 << 20),
]


class Endpoint(Protocol):
    """Gives a launched service's address, and control over its life."""

    token: str
    image_id: str | None
    # This is how long it may take to answer for the first time.
    patience_s: float

    @property
    def address(self) -> str: ...

    def how_it_ended(self, wait_s: float) -> BackendFailure | None:
        """Returns how the service ended, or None if it still runs after `wait_s` or if that cannot be known."""

    def why_silent(self) -> str:
        """Says why it runs and yet does not answer, if that can be known."""

    def stop(self) -> None: ...


def _authority() -> bytes | None:
    """Returns the certificates that a service's must be signed by, if not the usual ones."""
    if not (path := os.environ.get("LOCKSTEP_TLS_CA")):
        return None
    if "-----BEGIN CERTIFICATE-----" not in (text := read_text(Path(path), "LOCKSTEP_TLS_CA")):
        raise UsageError(f"LOCKSTEP_TLS_CA: {path} holds no PEM certificate")
    return text.encode()


def open_channel(address: str) -> grpc.Channel:
    scheme, _, target = address.partition("://")
    if scheme == "grpcs":
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(_authority()), _CHANNEL_OPTIONS)
    return grpc.insecure_channel(target, _CHANNEL_OPTIONS)


def why_no_answer(address: str, details: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return f"the certificate of {address} is not trusted, or has expired: name its issuer's in LOCKSTEP_TLS_CA"
    if re.search("Hostname Verification|not in peer certificate", details):
        return f"the certificate of {address} is for another name or address"
    if "WRONG_VERSION_NUMBER" in details:
        return f"the service at {address} has no TLS: use grpc://"
    is_hung_up_on = address.startswith("grpc:") and re.search("Socket closed|reset by peer|end of TCP", details, re.I)
    return f"no service answers at {address}{': if it has TLS, use grpcs://' if is_hung_up_on else ''}"
