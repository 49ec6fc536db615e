"""Every operator, one file per family."""

from onednn_ops.core import dispatch  # noqa: F401  (it makes operators callable)
