"""The routing table: where `auto` sends each kind of call, by instruction set and oneDNN version.

oneDNN gets every call that it serves correctly within 15% of the fastest route. An operator's
`auto` says which row a call belongs to. `onednn-ops bench routes` holds the rows against a machine.
"""

from collections.abc import Mapping
from typing import NamedTuple

from onednn_ops.backends.onednn import library
from onednn_ops.runtime import extension

MARGIN = 1.15
# For each of `library.LEVELS`, the oldest version from which oneDNN comes first. "portable" is
# any CPU on which our kernels run as plain C.
Levels = Mapping[str, tuple[int, int]]


def _since(version: tuple[int, int], *levels: str) -> Levels:
    return dict.fromkeys(levels, version)


NOWHERE: Levels = {}
PORTABLE = _since((3, 2), "portable")
AMX = _since((3, 2), "amx", "portable")
BF16 = {**AMX, **_since((3, 2), "avx512_bf16")}
AVX512 = {**BF16, **_since((3, 2), "avx512")}
WIDE = {**AVX512, **_since((3, 2), "sve")}
ALL_BUT_NEON = {**WIDE, **_since((3, 2), "avx2")}
EVERYWHERE = {**ALL_BUT_NEON, **_since((3, 2), "neon", "basic")}


class Row(NamedTuple):
    family: str
    kind: str
    onednn: Levels = NOWHERE
    # Elsewhere, whether NumPy comes before our kernel in a single call, and inside a program.
    numpy_alone: bool = False
    numpy_planned: bool = False

    def backends(self, planned: bool) -> tuple[str, ...]:
        """In the order that they are tried on this machine."""
        in_numpy = self.numpy_planned if planned else self.numpy_alone
        others = ("numpy",) if in_numpy else ("native",)
        level = "portable" if extension.ISA == "portable" else library.LEVEL
        first = level in self.onednn and self.onednn[level] <= library.VERSION
        return ("onednn", *others) if first else (*others, "onednn")


ROWS: list[Row] = []


def here() -> list[dict[str, str]]:
    """Where each row's single calls go on this machine."""
    return [
        {"family": row.family, "kind": row.kind, "backend": row.backends(False)[0]} for row in ROWS
    ]


def _row(family: str, kind: str, onednn: Levels = NOWHERE, *numpy: bool) -> Row:
    ROWS.append(Row(family, kind, onednn, *numpy))
    return ROWS[-1]


# A weight holds one layout, so the rows for frozen ones do not look at the other operand's size,
# unless it has only the one.
FIXED_PRODUCT = _row("product", "a model's weights, at its one size", ALL_BUT_NEON)
PACKED_PRODUCT = _row("product", "weights from pack", WIDE)
FRESH_PRODUCT = _row("product", "plain matrices", WIDE)
BLAS_PRODUCT = _row("product", "large or thin plain matrices", WIDE, True)
FEW_ROWS = _row(
    "product", "a few rows times a plain matrix", _since((3, 2), "avx512_bf16"), True, True
)
BF16_PRODUCT = _row("product", "bf16 times bf16", BF16)
HALF_PRODUCT = _row("product", "fp32 times weights stored as bf16", PORTABLE)
CHANGING_PRODUCT = _row("product", "small, or sizes that change", PORTABLE)
VECTOR_PRODUCT = _row("product", "a plain matrix and a vector; float64", NOWHERE, True)

DEEP_CONV = _row("convolution", "most", ALL_BUT_NEON)
WINOGRAD_CONV = _row("convolution", "frozen 3x3 with stride 1", PORTABLE)
SHALLOW_CONV = _row("convolution", "short sums and an activation", PORTABLE)
DEPTHWISE_CONV = _row("convolution", "depthwise", WIDE)
NARROW_CONV = _row("convolution", "narrow groups", {**WIDE, **_since((3, 13), "avx2")})
BF16_CONV = _row("convolution", "bf16 with bf16", BF16)
BF16_WINOGRAD_CONV = _row("convolution", "bf16, frozen 3x3 with stride 1", AMX)
CHANGING_CONV = _row("convolution", "bf16 weights alone, or image sizes that change", PORTABLE)
EVEN_TRANSPOSED = _row(
    "transposed convolution", "frozen, kernel a multiple of the stride", ALL_BUT_NEON
)
OTHER_TRANSPOSED = _row("transposed convolution", "others")

AVERAGES = _row("pooling", "fp32 averages at a fixed size", EVERYWHERE)
OTHER_POOLING = _row("pooling", "maxima, and others")

FIXED_LSTM = _row("recurrent", "LSTM at one size", AVX512)
WIDE_LSTM = _row("recurrent", "LSTM of 512 units or more", ALL_BUT_NEON)
OTHER_RECURRENT = _row("recurrent", "GRU, RNN, lengths, sizes that change")

PLAIN_ARITHMETIC = _row(
    "elementwise", "+ - * /, abs, sqrt, leaky_relu on large dense fp32", EVERYWHERE
)
FORMULAS = _row("elementwise", "other functions, broadcasts, bf16, and chains")
REDUCTIONS = _row("reduction", "sums, extremes, softmax and norms")
ATTENTION = _row("attention", "all")
MOVEMENT = _row("movement", "layouts, casts and resampling")
STRIDED_FLATTEN = _row("movement", "flatten of a strided array", EVERYWHERE)
NUMPY_FIRST = _row("other", "NumPy's own loops; small float64 and integer arrays", NOWHERE, True)
# What a new operator gets, until it has been measured.
UNMEASURED = Row("other", "not measured", EVERYWHERE)
