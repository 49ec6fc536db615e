"""Finds out which precision a model can ship in, and which steps have to stay in fp32."""

from onednn_ops.precision.auditing import audit

__all__ = ["audit"]
