"""`assert_equivalent`: what it learns from one example, the cases it derives, and their trial."""

from onednn_ops.testing.equivalence.check import assert_equivalent

__all__ = ["assert_equivalent"]
