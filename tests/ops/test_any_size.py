"""Work on integers and indices is lowered once, for every size."""

import numpy as np
import pytest

from onednn_ops.base.dtypes import BOOL, F32, INT32, INT64
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.sizes import Scope
from onednn_ops.core import routing
from onednn_ops.ops.arithmetic import ADD, SIN
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.indexing import FLAT_INDEX, SCATTER, TAKE
from onednn_ops.ops.logic import LESS, WHERE
from onednn_ops.ops.reductions import ARGMAX, CUMSUM, MAX, SUM
from onednn_ops.ops.sizes import ARANGE
from onednn_ops.runtime.builder import Builder

# Each calls operators through `on`, with fp32 x and int64 ids, both of shape (rows, columns).
PROGRAMS = {
    "take": lambda on, x, ids: on(TAKE, x, ids, axis=1),
    "flat index": lambda on, x, ids: on(FLAT_INDEX, ids, ids, sizes=(3, x.shape[1])),
    "scatter": lambda on, x, ids: on(SCATTER, x, on(MAX, ids, axis=1, keepdims=False), x),
    "range": lambda on, x, ids: on(ADD, ids, on(ARANGE, length=x.shape[1])),
    "mask": lambda on, x, ids: on(WHERE, on(ASTYPE, ids, dtype=BOOL), ids, on(LESS, x, x)),
    "divide": lambda on, x, ids: on(UFUNC, on(ASTYPE, x, dtype=INT32), ids, ufunc=np.remainder),
    "sum": lambda on, x, ids: on(SUM, ids, axis=0, keepdims=True),
    "running sum": lambda on, x, ids: on(CUMSUM, x, axis=0),
    "argmax": lambda on, x, ids: on(ARGMAX, x, axis=0, keepdims=False),
    "sine": lambda on, x, ids: on(SIN, on(ASTYPE, ids, dtype=F32)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lowering_needs_no_python_and_records_no_guard(name):
    b, scope = Builder(), Scope()
    shape = scope.symbol(5), scope.symbol(7)

    def lowered(op, *tensors, **attrs):
        specs = op.result_specs(tensors, attrs)
        made, choice = routing.lower(op, b, "auto", specs, tensors, attrs, planned=True)
        assert choice.backend == "native", choice
        return made[0]

    x, ids = (b.input(shape, dtype, dense_strides(shape)) for dtype in (F32, INT64))
    PROGRAMS[name](lowered, x, ids)
    assert not scope.guards
