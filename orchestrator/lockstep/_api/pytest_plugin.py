"""Gives pytest a fixture. Every pytest run loads this module where Lockstep is installed, so it imports little."""

from collections.abc import Iterator

import pytest


@pytest.fixture(scope="session")
def lockstep_services() -> Iterator[None]:
    """Keeps Lockstep's services running until the last test has ended."""
    from lockstep import keep_services

    with keep_services():
        yield
