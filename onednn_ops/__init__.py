"""oneDNN for NumPy: fp32 and bf16 operators that give NumPy's answers, faster."""

from onednn_ops import _released  # noqa: F401  (old pickles need it)
from onednn_ops.autodiff import grad, vjp
from onednn_ops.backends.machine import VERSION as __version__  # noqa: F401
from onednn_ops.backends.machine import info
from onednn_ops.base.dtypes import bfloat16
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.base.layouts import convert_shape
from onednn_ops.base.settings import device, record
from onednn_ops.jitting import jit
from onednn_ops.ops import attention as _attention  # noqa: F401  (only graphs call these five)
from onednn_ops.ops import recurrent as _recurrent  # noqa: F401
from onednn_ops.ops import resampling as _resampling  # noqa: F401
from onednn_ops.ops import rotary as _rotary  # noqa: F401
from onednn_ops.ops import transposed as _transposed  # noqa: F401
from onednn_ops.ops.activations import (
    elu,
    erf,
    exp,
    gelu,
    leaky_relu,
    log,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from onednn_ops.ops.arithmetic import (
    abs,
    add,
    clip,
    divide,
    maximum,
    minimum,
    multiply,
    sqrt,
    subtract,
)
from onednn_ops.ops.casts import astype
from onednn_ops.ops.convolution import conv
from onednn_ops.ops.cross import cross
from onednn_ops.ops.matmul import linear, matmul, pack
from onednn_ops.ops.movement import convert_layout, flatten, nchw_to_nhwc, nhwc_to_nchw, transpose
from onednn_ops.ops.normalization import layer_norm, log_softmax, softmax
from onednn_ops.ops.pooling import avg_pool, max_pool
from onednn_ops.ops.products import cumprod
from onednn_ops.ops.reductions import max, mean, min, sum
from onednn_ops.runtime.threads import get_num_threads, set_num_threads
from onednn_ops.storage import load, save

__all__ = [
    "bfloat16", "astype",
    "convert_layout", "convert_shape", "nchw_to_nhwc", "nhwc_to_nchw", "transpose",
    "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "tanh",
    "exp", "log", "sqrt", "abs", "erf", "clip",
    "add", "subtract", "multiply", "divide", "maximum", "minimum",
    "sum", "mean", "max", "min", "cumprod",
    "softmax", "log_softmax", "layer_norm",
    "matmul", "linear", "pack",
    "conv", "max_pool", "avg_pool",
    "flatten", "cross", "grad", "vjp", "jit", "save", "load",
    "device", "record", "UnsupportedError", "set_num_threads", "get_num_threads", "info",
]  # fmt: skip
