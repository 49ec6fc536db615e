"""What each value of `precision=` rounds."""

from typing import NamedTuple

from onednn_ops.base.dtypes import BF16, F16, DType


class Scheme(NamedTuple):
    name: str
    bits: int  # of a weight of a product or a convolution
    stored: DType | None = None  # the 16-bit floats that hold those weights
    results: DType | None = None  # and those that hold each step's result
    # The source's nodes are the steps, and inputs, outputs and all constants are rounded too.
    every_op: bool = False
    integers: bool = False  # the weights are integers with scales
    fp8: bool = False  # both operands of each product are rounded, and no result

    @property
    def narrows(self) -> bool:
        return self is not FP32


FP32 = Scheme("fp32", 32)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        FP32,
        Scheme("bf16-weights", 16, BF16),
        Scheme("bf16", 16, BF16, BF16),
        Scheme("bf16-every-op", 16, BF16, BF16, every_op=True),
        Scheme("fp16", 16, F16, F16),
        Scheme("fp8", 8, fp8=True),
        Scheme("int8-weights", 8, integers=True),
        Scheme("int4-weights", 4, integers=True),
    )
}
