"""Real numbers that integers stand for."""

from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, I8, U8, Array, DType

BYTES = (U8, I8)


class Grid(NamedTuple):
    """An integer q of this dtype stands for (q - zero) * scale."""

    scale: float
    zero: int
    dtype: DType

    @property
    def low(self) -> int:
        """The fewest steps from zero that the dtype holds."""
        return int(np.iinfo(self.dtype).min) - self.zero

    @property
    def operands(self) -> tuple[Array, Array]:
        return np.array(self.scale, F32), np.array(self.zero, self.dtype)
