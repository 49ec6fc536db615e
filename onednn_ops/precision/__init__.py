"""Finds out what bf16 does to a model, and which steps have to stay in fp32."""

from onednn_ops.precision.auditing import audit

__all__ = ["audit"]
