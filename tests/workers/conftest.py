"""These tests open ports, so they run where only loopback exists."""

import socket

import pytest

from workers import servers


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.fail("run these under scripts/isolated, as docs/contributing.md says")


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.mlflow_server(folder := tmp_path_factory.mktemp("mlflow")) as server:
        server.folder = folder
        yield server


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with servers.hub_server() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        for name, value in (
            ("ENDPOINT", hub.address),
            ("TOKEN", servers.TOKEN),
            ("HUB_DISABLE_XET", "1"),
        ):
            monkeypatch.setenv(f"HF_{name}", value)
        yield hub
