"""The guard that keeps this tier quick."""

import socket

import pytest


def test_a_unit_test_cannot_start_a_process(lockstep):
    with pytest.raises(pytest.fail.Exception, match="starts no process"):
        lockstep.start("--version")


def test_a_unit_test_cannot_connect():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket() as client,
        pytest.raises(pytest.fail.Exception, match="opens no connection"),
    ):
        client.connect(server.getsockname())
