"""NumPy's calls as nodes of a graph: our operators where there is a rule, and else NumPy itself."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import inverse, permutation
from onednn_ops.compiler.graph import Graph, NotYetKnown, Value
from onednn_ops.core.op import Op
from onednn_ops.jitting.arrays import Traced, method
from onednn_ops.ops.casts import astype
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.views import INDEX, PERMUTE, RESHAPE, UPDATE, basic_key
from onednn_ops.tracing import rules

DECLINED = (Refusal, NotYetKnown, TypeError, ValueError, IndexError, AttributeError, OverflowError)
# The shapes of their results depend on data. Any other such function is caught when it runs.
RAGGED = (
    "nonzero flatnonzero argwhere unique unique_values unique_counts compress extract trim_zeros "
    "intersect1d union1d setdiff1d setxor1d"
)
# They read no values of their first argument.
METADATA = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast}
LIKE = {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
# They may return their argument. From any other function, that is a sign of having written to it.
UNCHANGING = (
    "array asarray asanyarray ascontiguousarray asfortranarray astype atleast_1d atleast_2d "
    "atleast_3d broadcast_arrays conj conjugate real squeeze reshape"
)


class Diverged(Exception):
    """A NumPy step gave a shape or a dtype other than the traced one."""


def cast(x: Any, dtype: Any) -> Any:
    if type(x) is not Value:
        return np.array(x, dtype)
    return x if x.dtype == dtype else astype(x, dtype)


def _assigned(y: Any, x: Any, key: Any, values: Any) -> Any:
    values = cast(values, x.dtype)
    if (basic := basic_key(key)) is not None:
        whole = all(part is ... or part == (None, None, None) for part in basic)
        return values if whole and values.shape == x.shape else UPDATE(x, values, key=basic)
    if key.dtype != bool or key.shape != x.shape or values.ndim:
        raise Refusal("an assignment by an array of indices")
    return WHERE(key, values, x)


def _scalar_power(y: Any, x: Any, exponent: Any) -> Any:
    if exponent == 0.5:
        raise Refusal("NumPy takes a square root only of an array, which matters at -inf")
    return rules.UFUNCS["power"](x, exponent)


# These take the traced result first. Copies cost nothing, since a graph's values never change.
OWN_RULES: dict[Any, Callable[..., Any]] = {
    operator.getitem: lambda y, x, key: rules.index(x, key),
    operator.pow: _scalar_power,
    operator.setitem: _assigned,
    method("astype"): lambda y, x, *args, **kwargs: cast(x, y.dtype),
    method("copy"): lambda y, x, order=None: x,
    method("flatten"): lambda y, x: RESHAPE(x, shape=y.shape),
    method("clip"): lambda y, x, min=None, max=None: rules.FUNCTIONS[np.clip](x, min, max),
    method("fill"): lambda y, x, value: _assigned(y, x, ..., value),
    np.copyto: lambda y, x, source: _assigned(y, x, ..., source),
}


def by_rule(function: Any, rule: Any, arguments: Any, results: list[Any]) -> Any:
    """The symbols of the results; None unless a rule gives just their shapes and dtypes."""
    args, kwargs = arguments
    try:
        if rule := rule or OWN_RULES.get(function):
            made = rule(results[0], *args, **kwargs)
        elif type(function) is not np.ufunc:
            made = rules.call_function(function, args, kwargs)
        elif function.__name__ in rules.UFUNCS or kwargs or function.signature or function.nout > 1:
            made = rules.call_ufunc(function, "__call__", args, kwargs)
        else:
            made = UFUNC(*args, ufunc=function)
        symbols = trees.flatten(made)[0]
        return symbols if _specs(symbols) == _specs(results) else None
    except DECLINED:
        return None


def _specs(arrays: list[Any], ragged: bool = False) -> list[Any]:
    return [(x.ndim if ragged else x.shape, x.dtype) for x in arrays]


def in_numpy(
    graph: Graph,
    function: Any,
    structure: Any,
    symbols: list[Any],
    scalars: list[bool],
    results: list[Any],
    ragged: bool,
) -> list[Any]:
    """A step that calls the function on every run. `scalars` marks the NumPy scalars."""
    places = [i for i, symbol in enumerate(symbols) if type(symbol) is Value]
    fixed = [None if type(symbol) is Value else symbol for symbol in symbols]
    name, expected = getattr(function, "__name__", "numpy"), _specs(results, ragged)
    where = graph.names

    def code(*arrays: Any) -> tuple[Any, ...]:
        leaves = list(fixed)
        for i, array in zip(places, arrays, strict=True):
            leaves[i] = array[()] if scalars[i] else array
        args, kwargs = trees.unflatten(structure, leaves)
        made = [*map(np.asarray, trees.flatten(function(*args, **kwargs))[0])]
        if _specs(made, ragged) != expected:
            raise Diverged(where[-1], f"the shape or dtype that {name} gives depends on data")
        return tuple(made)

    step = graph.node(
        Op(name, reference=code, results=len(results)), [symbols[i] for i in places], {}
    )
    graph.nodes.append(step)
    outputs = [*step.outputs]
    for value, result in zip(outputs, results, strict=True):
        value.known_dtype, value.known_ndim = result.dtype, result.ndim
        value.known_shape = None if ragged and result.ndim else result.shape
    return outputs


def written_back(view: Any, parent: Any, new: Any) -> Any:
    """The parent after its view has taken new values; None if the view cannot be undone."""
    while view is not parent:
        node = getattr(view, "node", None)
        if node is None or node.op not in (INDEX, PERMUTE, RESHAPE):
            return None
        view = node.args[0]
        if node.op is INDEX:
            new = UPDATE(view, new, **node.attrs)
        elif node.op is PERMUTE:
            new = PERMUTE(new, axes=inverse(permutation(node.attrs["axes"], view.ndim)))
        else:
            new = RESHAPE(new, shape=view.shape)
    return new


def is_stored_already(function: Any, args: Any) -> bool:
    """`x[i] += 1` ends by assigning the view x[i] to itself."""
    if function is not operator.setitem or type(args[2]) is not Traced:
        return False
    x, key, view = args
    if view.parent is not x or not view.redo or any(map(_is_tracer, trees.flatten(key)[0])):
        return False
    return bool(x.value[key].__array_interface__ == view.value.__array_interface__)


def _is_tracer(x: Any) -> bool:
    return isinstance(x, Traced)


def is_ragged(function: Any, operands: list[Any]) -> bool:
    tracers = [x for x in operands if isinstance(x, Traced)]
    if function is operator.getitem:
        masks = [x for x in operands[1:] if isinstance(x, Traced) and x.dtype.kind == "b"]
        if not all(mask.is_constant for mask in masks):
            return True
    lone_where = function is np.where and len(operands) == 1
    named = getattr(function, "__name__", "") in RAGGED.split()
    return named or lone_where or any(x.ragged for x in tracers)
