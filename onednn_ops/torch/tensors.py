"""Tensors as arrays and back, without copies."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from onednn_ops.base.dtypes import BF16, Array

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
}


class _Exported:
    """Tensor.__dlpack__ takes microseconds over checks that Dynamo's guards have made."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self._tensor)


def as_array(value: torch.Tensor | int) -> Array:
    """Not Tensor.numpy(), after which the user could never resize the tensor."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    if value.dtype is torch.bfloat16:
        return as_array(value.view(torch.int16)).view(BF16)
    return np.from_dlpack(_Exported(value))


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
