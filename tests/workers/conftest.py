"""These tests open ports, so they run where only loopback exists."""

import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.fail("run these under scripts/isolated, as docs/contributing.md says")
