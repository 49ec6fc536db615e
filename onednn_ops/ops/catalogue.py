"""Every operator, including the families that only a front end imports."""

import importlib
import pkgutil

from onednn_ops import ops
from onednn_ops.core.op import OPERATORS, Op


def every_operator() -> dict[str, Op]:
    """The same in every process, whatever else it has imported."""
    for family in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{family.name}")
    return OPERATORS
