"""Freezes weights so that each is packed once, and names the bf16 modes."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onednn_ops.backends.packed import Packed
from onednn_ops.base.dtypes import BF16, F32, Array
from onednn_ops.compiler.graph import Graph, Node
from onednn_ops.ops.casts import astype

PRECISIONS = ("fp32", "bf16-weights", "bf16")
BF16_MAX = float(ml_dtypes.finfo(BF16).max)


def place_of(w: Array) -> Hashable:
    """Each use of a transposed weight is a view of its own, of the same memory."""
    return w.__array_interface__["data"][0], w.shape, w.strides, w.dtype


def freeze_weights(graph: Graph) -> None:
    frozen: dict[Hashable, Packed] = {}
    for node in graph.nodes:
        for i in getattr(node.op, "weights", ()):
            if type(w := node.args[i]) is np.ndarray:
                node.args[i] = frozen.setdefault(place_of(w), Packed(w))


def saturates(constant: Any) -> bool:
    """Whether rounding a constant to bf16 could turn a finite value into an infinity."""
    if type(constant) is not float and getattr(constant, "dtype", None) != F32:
        return False
    values = np.asarray(constant)
    if values.min(initial=0) >= -BF16_MAX and values.max(initial=0) <= BF16_MAX:
        return False
    return bool((np.isfinite(values) & (np.abs(values) > BF16_MAX)).any())


def saturated(constant: Any) -> Any:
    if type(constant) not in (float, np.ndarray) or not saturates(constant):
        return constant
    clamped = np.where(np.isfinite(constant), np.clip(constant, -BF16_MAX, BF16_MAX), constant)
    return float(clamped) if type(constant) is float else clamped


@dataclass(frozen=True)
class Precision:
    mode: str = "fp32"
    keep_fp32: frozenset[str] = frozenset()

    @staticmethod
    def checked(mode: str, keep_fp32: Collection[str] = ()) -> "Precision":
        if not isinstance(mode, str) or mode not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {mode!r}")
        return Precision(mode, frozenset([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32))

    @property
    def narrows(self) -> bool:
        return self.mode != "fp32"

    def of(self, node: Node) -> str:
        return self.mode if self.keep_fp32.isdisjoint(node.names) else "fp32"


def narrowed(w: Packed) -> Packed:
    return w.derived("bf16", lambda a: astype(saturated(a), BF16))
