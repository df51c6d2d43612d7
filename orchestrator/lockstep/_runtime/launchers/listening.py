"""Describes where a service listens, and what it asks of its clients."""

import os
import re
from dataclasses import dataclass

from lockstep._base.errors import UsageError


def token_setting() -> str:
    token = os.environ.get("LOCKSTEP_TOKEN", "").strip()
    if not re.fullmatch("[ -~]*", token):
        raise UsageError("LOCKSTEP_TOKEN may hold only printable ASCII")
    return token


@dataclass(frozen=True)
class ListenSettings:
    host: str = "127.0.0.1"
    port: int = 0
    token: str = ""
    # These are the certificate and its key, as PEM.
    tls: tuple[str, str] | None = None

    def at(self, port: int | str) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    @property
    def variables(self) -> dict[str, str]:
        """Returns the secrets as environment variables, since any user can read a command line."""
        certificate, key = self.tls or ("", "")
        return {"LOCKSTEP_TOKEN": self.token, "LOCKSTEP_SERVICE_CERT": certificate, "LOCKSTEP_SERVICE_KEY": key}
