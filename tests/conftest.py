import os

import pytest
from hypothesis import HealthCheck, settings
from support import BF16, DEVICES, F32

# For pytest's workers, which start later. BLAS's idle threads would spin on each other's cores.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.fixture(params=["auto", "onednn", "native", "numpy"])
def device(request):
    if request.param not in DEVICES:
        pytest.skip("oneDNN is not loaded")
    return request.param


@pytest.fixture(params=[F32, BF16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--skip-devices", default="", help="leave out their cases, as in numpy,native")


def pytest_collection_modifyitems(config, items):
    skipped = config.getoption("skip_devices").split(",")
    devices = [
        item.callspec.params.get("device") if hasattr(item, "callspec") else None for item in items
    ]
    items[:] = [item for item, device in zip(items, devices, strict=True) if device not in skipped]
