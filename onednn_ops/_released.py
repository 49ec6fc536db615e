"""Modules that have moved, under the names that released pickles know them by."""

import sys

from onednn_ops.runtime import packed, threads

sys.modules["onednn_ops.backends.packed"] = packed
sys.modules["onednn_ops.backends.threads"] = threads
