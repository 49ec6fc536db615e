"""All of NumPy's namespace, accelerated where we have an operator: `import onednn_ops.numpy as np`.

The names here are NumPy's, so this package's own modules and helpers begin with an underscore.
"""

import typing as _typing

import numpy as _numpy

from onednn_ops.numpy import _calls, _submodules

if _typing.TYPE_CHECKING:
    from numpy import *  # noqa: F403

__all__ = list(_numpy.__all__)


def __getattr__(name: str) -> _typing.Any:
    """Submodules that NumPy imports on first use, private names, and its advice on removed ones."""
    value = getattr(_numpy, name)
    if name in __all__:
        globals()[name] = value
    return value


def __dir__() -> list[str]:
    return dir(_numpy)


globals().update({name: value for name, value in vars(_numpy).items() if name in __all__})
globals().update(_calls.accelerated())
_submodules.install()
