import functools
import gc
import os
import shutil
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PJRT_DEVICE": "CPU",
    "CPU_NUM_DEVICES": "8",
    "TPU_SKIP_MDS_QUERY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "KUBECONFIG": "/nonexistent",  # never the developer's own cluster
}
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # nor the one that runs these tests
if "PYTEST_XDIST_WORKER" in os.environ:  # each has a core
    os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # as the command does


def pytest_addoption(parser):
    parser.addoption("--data", help="the folder of public data sets, for the slow tests")
    parser.addoption("--kuberay", help="KubeRay's ray.io_rayclusters.yaml, for strict validation")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEWELL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """fsync only guards against a power cut, and takes a tenth of the tests' time on some disks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Or each full collection would search the million objects that the libraries have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_patch_outlasts_its_test():
    yield
    mock.patch.stopall()


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model("bert")` is the folder of a tiny random BERT, made once."""
    import tiny

    made = {}

    def folder(kind, **options):
        key = repr((kind, options))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """Like `model`, for the kinds in pictures.py."""
    import pictures

    return functools.cache(lambda kind: pictures.save(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
