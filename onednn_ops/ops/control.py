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
    while (not has_condition or is_going(condition)) and trip < limit:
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
        _check_like_first(rows[0], rows[-1], trip)
        trip += 1
    specs = scans if callable(scans) else lambda: scans
    columns = stacked([*zip(*rows, strict=True)], specs if not rows else tuple)
    return (*(value.copy() for value in values), *columns)


def is_going(condition: object) -> bool:
    return bool(_item("condition", condition, "b", "bool"))


def stacked(columns: Sequence[Sequence[Array]], specs: Callable[[], Sequence[Spec]]) -> list[Array]:
    """Each scan's values along a new first axis. After no trips there are no columns."""
    if not columns:
        return [np.empty((0, *spec.shape), spec.dtype) for spec in specs()]
    columns = [
        [x if type(x) is np.ndarray else _array("scanned value", x) for x in column]
        for column in columns
    ]
    first = [column[0] for column in columns]
    if any(len({(x.shape, x.dtype) for x in column}) > 1 for column in columns):
        for trip, row in enumerate(zip(*columns, strict=True)):
            _check_like_first(first, row, trip)
    return [np.array(column, column[0].dtype) for column in columns]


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


def _check_like_first(first: Sequence[Array], row: Sequence[Array], trip: int) -> None:
    kinds = [[(x.shape, x.dtype) for x in each] for each in (first, row)]
    if kinds[0] != kinds[1]:
        was, now = (", ".join(f"{d}{list(s)}" for s, d in each) or "none" for each in kinds)
        raise ValueError(f"loop: the scanned values were {was}, but {now} on trip {trip}")
