"""Named arrays, and operators and nets that run on them, in the manner of Caffe2 and Paddle."""

from onednn_ops.workspace.nets import Net, Operator
from onednn_ops.workspace.scopes import Workspace
from onednn_ops.workspace.scopes import as_function as as_function

__all__ = ["Operator", "Net", "Workspace"]
