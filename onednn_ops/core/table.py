"""The routing table: where `auto` sends each kind of call, by instruction set and oneDNN version.

oneDNN gets every call that it serves correctly within 15% of the fastest route. An operator's
`auto` says which row a call belongs to. `onednn-ops bench routes` holds the rows against a machine.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from onednn_ops.backends.onednn import library
from onednn_ops.runtime import extension

MARGIN = 1.15
# From how many items a kernel pays, in a loop that waits for memory and in one that does not.
STREAMED, COSTLY = 1 << 18, 1 << 15
# For each of `library.LEVELS`, the oldest version from which oneDNN comes first. "portable" is
# any CPU on which our kernels run as plain C.
Levels = Mapping[str, tuple[int, int]]
# When NumPy takes the place of our kernel. Inside a program it would put Python between steps.
Numpy = Literal["never", "alone", "always"]


def _since(version: tuple[int, int], *levels: str) -> Levels:
    return dict.fromkeys(levels, version)


NOWHERE: Levels = {}
PORTABLE = _since((3, 2), "portable")
BF16 = _since((3, 2), "portable", "avx512_bf16", "amx")
AVX512 = {**BF16, **_since((3, 2), "avx512")}
WIDE = {**AVX512, **_since((3, 2), "sve")}
ALL_BUT_NEON = {**WIDE, **_since((3, 2), "avx2")}
EVERYWHERE = {**ALL_BUT_NEON, **_since((3, 2), "neon", "basic")}


class Row(NamedTuple):
    family: str
    kind: str
    onednn: Levels = NOWHERE
    numpy: Numpy = "never"

    def backends(self, planned: bool) -> tuple[str, ...]:
        """In the order that they are tried on this machine."""
        in_numpy = self.numpy == "always" or (self.numpy == "alone" and not planned)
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


def _row(family: str, kind: str, onednn: Levels = NOWHERE, numpy: Numpy = "never") -> Row:
    ROWS.append(Row(family, kind, onednn, numpy))
    return ROWS[-1]


# A weight holds one layout, so the rows for frozen ones do not look at the other operand's size,
# unless it has only the one. And oneDNN generates code for each size, which ours need not.
FIXED_PRODUCT = _row("product", "a fixed-size model's weights, 64 rows or more", ALL_BUT_NEON)
PACKED_PRODUCT = _row("product", "other frozen weights", WIDE)
FRESH_PRODUCT = _row("product", "plain matrices", ALL_BUT_NEON)
FUSED_PRODUCT = _row("product", "plain matrices, with an ending or in a program", WIDE)
THIN_PRODUCT = _row("product", "thin plain matrices", ALL_BUT_NEON, "alone")
# On AVX2 oneDNN is level with BLAS at best, and takes 1.4 times as long at unlucky addresses.
LARGE_PRODUCT = _row("product", "large plain matrices", WIDE, "alone")
FEW_ROWS = _row("product", "a few rows by a plain matrix", _since((3, 2), "avx512_bf16"), "always")
BF16_PRODUCT = _row("product", "bf16 by bf16", BF16)
HALF_PRODUCT = _row("product", "fp32 by weights stored in 16 bits", PORTABLE)
CODED_PRODUCT = _row("product", "by weights in 4-bit or 8-bit blocks, convolutions too")
CHANGING_PRODUCT = _row("product", "sizes that change, or small under jit", PORTABLE)
VECTOR_PRODUCT = _row("product", "with a vector, or in float64", numpy="alone")

MOST_CONVS = _row("convolution", "most, and depthwise", ALL_BUT_NEON)
GROUPED_CONV = _row("convolution", "in groups", {**WIDE, **_since((3, 13), "avx2")})
BF16_CONV = _row("convolution", "bf16 by bf16", BF16)
BF16_DEPTHWISE = _row("convolution", "depthwise in bf16, which oneDNN would widen", PORTABLE)
WINOGRAD_CONV = _row("convolution", "frozen 3x3 with stride 1", PORTABLE)
PLANE_CONV = _row("convolution", "large filters on four channels or fewer", PORTABLE)
SMALL_CONV = _row("convolution", "in a program: light, or 1x1 on 256 pixels or fewer", PORTABLE)
SHALLOW_CONV = _row("convolution", "short sums with a residual or a costly activation", PORTABLE)
CHANGING_CONV = _row("convolution", "sizes that change, or 16-bit weights alone", PORTABLE)
EVEN_TRANSPOSED = _row("convolution", "transposed, kernel a multiple of the stride", ALL_BUT_NEON)
OTHER_TRANSPOSED = _row("convolution", "other transposed")

# Without VNNI, one large weight costs oneDNN a second pass.
VNNI = AVX512 if library.EXACT_BYTES else PORTABLE
PLAIN_BYTES = _row("int8", "fixed sizes, uint8 inputs and no residual", VNNI)
OTHER_BYTES = _row("int8", "other products and convolutions")

AVERAGES = _row("pooling", "fp32 averages", EVERYWHERE)
SMALL_MAXIMA = _row("pooling", "fp32 maxima, within the cache", AVX512)
OTHER_POOLING = _row("pooling", "others, and image sizes that change")

FIXED_LSTM = _row("recurrent", "a fixed-size model's LSTM, wide or batched", AVX512)
OTHER_RECURRENT = _row("recurrent", "GRU, RNN, lengths, and sizes that change")

PLAIN_ARITHMETIC = _row("elementwise", "large fp32 + - * /, abs, sqrt and relus", EVERYWHERE)
FORMULAS = _row("elementwise", "other functions, broadcasts, bf16 and chains")

LAYER_NORM = _row("reduction", "large fp32 layer norm", ALL_BUT_NEON)
SOFTMAX = _row("reduction", "large fp32 softmax", _since((3, 13), "avx512", "avx512_bf16", "amx"))
REDUCTIONS = _row("reduction", "sums, extremes, other norms and softmaxes")
ATTENTION = _row("attention", "all")

STRIDED_FLATTEN = _row("movement", "flatten of a strided array", EVERYWHERE)
MOVEMENT = _row("movement", "layouts, casts, concatenation and resampling")
NUMPY_FIRST = _row("other", "small arrays of other dtypes, and NumPy's own loops", numpy="alone")
# What a new operator gets, until it has been measured.
UNMEASURED = Row("other", "not measured", EVERYWHERE)
