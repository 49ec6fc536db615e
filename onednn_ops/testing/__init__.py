"""Checks that two implementations of an operator agree, for NumPy, PyTorch and JAX code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onednn_ops.testing import strategies
    from onednn_ops.testing.checks import assert_device_checks, assert_reference_checks
    from onednn_ops.testing.closeness import assert_close
    from onednn_ops.testing.equivalence import assert_equivalent
    from onednn_ops.testing.gradients import assert_gradient_checks
    from onednn_ops.testing.models.agreement import assert_models_agree
    from onednn_ops.testing.optest import OpTest
    from onednn_ops.testing.subject import run_with_warmup

__all__ = [
    "assert_close", "assert_device_checks", "assert_reference_checks", "assert_gradient_checks",
    "assert_equivalent", "assert_models_agree", "OpTest", "run_with_warmup", "strategies",
]  # fmt: skip

# Loaded on first use: hypothesis is optional, and pytest imports this package in every project.
_MODULES = {
    "assert_close": "closeness",
    "assert_device_checks": "checks",
    "assert_reference_checks": "checks",
    "assert_gradient_checks": "gradients",
    "assert_equivalent": "equivalence",
    "assert_models_agree": "models.agreement",
    "OpTest": "optest",
    "run_with_warmup": "subject",
    "strategies": "strategies",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    return module if name == "strategies" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted(__all__)
