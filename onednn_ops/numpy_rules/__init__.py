"""One record for each NumPy function that we know, serving `jit`, `grad` and the namespace."""

from onednn_ops.numpy_rules import (
    elementwise,
    indexing,
    making,
    products,
    reductions,
    shapes,
    steps,
)
from onednn_ops.numpy_rules.rule import RULES, Rule, rule_for

__all__ = [
    "RULES", "Rule", "rule_for",
    "elementwise", "indexing", "making", "products", "reductions", "shapes", "steps",
]  # fmt: skip
