import socket
import subprocess

import pytest
from hypothesis import settings

# Hypothesis draws the same examples on every run.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def nothing_outside(monkeypatch):
    """Services, engines and installers need a process, and Docker and downloads need a connection."""

    # What pytest.fail raises is no Exception, so it is not taken for a backend's failure.
    def start(_process, args, *_, **__):
        pytest.fail(f"a unit test starts no process, but this one starts {args}: move it out of tests/unit")

    def connect(_socket, address):
        pytest.fail(f"a unit test opens no connection, but this one calls {address}: move it out of tests/unit")

    monkeypatch.setattr(subprocess.Popen, "__init__", start)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket.socket, "connect_ex", connect)
