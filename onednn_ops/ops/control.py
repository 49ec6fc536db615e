"""The loop that ONNXWhile, and ONNX's Loop and Scan, are written in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Spec
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Tracer


def loop(
    body: Callable[..., Sequence[Any]],
    trip_count: Any,
    condition: Any,
    carried: Sequence[Any],
    scans: Sequence[Spec] | Callable[[], Sequence[Spec]] = (),
) -> tuple[Array, ...]:
    """The last carried values, then each scanned value stacked along a new first axis.

    `body(iteration, condition, *carried)` returns `(condition, *carried, *scanned)`. The loop ends
    after `trip_count` trips or at a false condition; the one that is None is ignored.

    Only zero trips need `scans`: the spec of one trip's value for each scan, or a function that
    gives them. The results are then of shape (0, *spec.shape).
    """
    if trip_count is None and condition is None:
        raise ValueError("loop: with neither a trip count nor a condition it would never end")
    limit = np.inf if trip_count is None else _item("trip count", trip_count, "iu", "integer")
    has_condition = condition is not None
    condition = _array("condition", condition if has_condition else True)
    values = [_array("carried value", value) for value in carried]
    count, trip = len(values), 0
    rows: list[list[Array]] = []
    while (not has_condition or _item("condition", condition, "b", "bool")) and trip < limit:
        results = body(np.array(trip, np.int64), condition, *values)
        if not isinstance(results, tuple | list) or len(results) <= count:
            got = len(results) if isinstance(results, tuple | list) else type(results).__name__
            raise ValueError(
                f"loop: the body must return a condition and {count} carried values, got {got}"
            )
        condition = _array("condition", results[0])
        values = [_array("carried value", value) for value in results[1 : 1 + count]]
        # Copied, since a body may write its next result into the same array.
        rows.append([_array("scanned value", value).copy() for value in results[1 + count :]])
        _check_like_first(rows)
        trip += 1
    if rows:
        stacked = [np.array(column, column[0].dtype) for column in zip(*rows, strict=True)]
    else:
        specs = scans() if callable(scans) else scans
        stacked = [np.empty((0, *spec.shape), spec.dtype) for spec in specs]
    return (*(value.copy() for value in values), *stacked)


def _array(role: str, value: Any) -> Array:
    array = as_operand("loop", value)
    if isinstance(array, Tracer):
        raise TypeError(
            f"loop: a {role} is traced, and a loop cannot be differentiated or compiled; "
            "write it as a Python loop"
        )
    if type(array) is not np.ndarray:
        raise TypeError(f"loop: a {role} must be an array, got {value!r}")
    return array


def _item(role: str, value: Any, kinds: str, wanted: str) -> Any:
    array = _array(role, value)
    if array.dtype.kind not in kinds:
        raise TypeError(f"loop: the {role} must be one {wanted}, got dtype {array.dtype}")
    if array.size != 1:
        raise ValueError(f"loop: the {role} must be one {wanted}, got shape {array.shape}")
    return array.item()


def _check_like_first(rows: list[list[Array]]) -> None:
    first, last = ([(x.shape, x.dtype) for x in rows[i]] for i in (0, -1))
    if first != last:
        was, now = (", ".join(f"{d}{list(s)}" for s, d in row) or "none" for row in (first, last))
        raise ValueError(f"loop: the scanned values were {was}, but {now} on trip {len(rows) - 1}")
