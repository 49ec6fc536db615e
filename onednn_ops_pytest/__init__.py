"""The pytest plugin. It stands outside the package so that other projects' tests, which load
every installed plugin, do not load oneDNN and OpenMP with it.
"""

from collections.abc import Iterator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "requires_native_bf16: skip unless the CPU computes in bf16")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("requires_native_bf16"):
        import onednn_ops as dnn

        if not dnn.info()["native_bf16"]:
            pytest.skip("oneDNN has no bf16 arithmetic on this CPU")


@pytest.fixture(params=["auto", "onednn", "native", "numpy"])
def dnn_device(request: pytest.FixtureRequest) -> Iterator[str]:
    """Run the test once on each device of onednn_ops, and give it that device's name."""
    import onednn_ops as dnn

    if request.param == "onednn" and not dnn.info()["onednn"]:
        pytest.skip("oneDNN is not loaded")
    with dnn.device(request.param):
        yield request.param
