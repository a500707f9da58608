"""One suite, three routes. Tests that take the `device` fixture run on each of them.

emulated: the PyTorch twins on a CPU.
interpreted: the GPU route on a CPU, with Triton's interpreter and a stand-in for cuBLAS.
cuda: the GPU route on a GPU.
"""

import os

import pytest
from hypothesis import HealthCheck, settings

ROUTES = ("emulated", "interpreted", "cuda")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--route", choices=ROUTES, default="emulated")


def pytest_configure(config):
    config.addinivalue_line("markers", "routes(*names): run on these routes only")
    if config.getoption("route") == "interpreted":
        # Triton reads this when a kernel is defined, so a process has one mode for good.
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.support import rehearsal

        rehearsal.install()


def pytest_collection_modifyitems(config, items):
    def routes_of(item):
        if marker := item.get_closest_marker("routes"):
            return marker.args
        return ROUTES if "device" in item.fixturenames else ("emulated",)

    route = config.getoption("route")
    config.hook.pytest_deselected(items=[item for item in items if route not in routes_of(item)])
    items[:] = [item for item in items if route in routes_of(item)]


@pytest.fixture(scope="session")
def route(request):
    return request.config.getoption("route")


@pytest.fixture(scope="session")
def device(route):
    return "cuda" if route == "cuda" else "cpu"


@pytest.fixture(params=["tensorwise", "delayed", "rowwise", "blockwise"])
def recipe(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def slow_disk(monkeypatch):
    from tests.support.writers import SlowDisk

    return SlowDisk(monkeypatch)


@pytest.fixture
def io(monkeypatch):  # after `monkeypatch`, so that a slow disk outlasts it
    from lightning_fp8 import SharedMemoryCheckpointIO

    plugin = SharedMemoryCheckpointIO()
    yield plugin
    plugin.teardown()
