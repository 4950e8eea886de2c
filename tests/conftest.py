import gc
import os
import tempfile

import pytest
import torch

import workbench  # noqa: F401  (switches ONNX Runtime's telemetry off before a test imports it)
from workbench.core.torch_compat import preload_onnx_exporter

# Test processes share the cores. One thread each is faster than all of them spinning.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Do once what a long run would otherwise repeat, as the fork server does for its workers."""
    if os.environ.get("PYTEST_XDIST_WORKER"):
        preload_onnx_exporter()
    gc.freeze()  # Each full collection would walk all of torch and transformers.


@pytest.fixture(scope="session", autouse=True)
def own_settings():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", folder)
        patch.setenv("WORKBENCH_TIMING_S", "0.1")  # no test rests on a timing
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def only_built_in_backends():
    from workbench.backends import registry

    yield
    registry.BACKENDS.clear()
    registry.BACKENDS.update(registry.BUILT_IN)
