"""Keeps quantised models in integers: finds their products, and fuses what follows those."""

from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, I8, INT32, Array
from onednn_ops.base.grids import BYTES, Grid
from onednn_ops.base.sizes import all_same
from onednn_ops.compiler.graph import Argument, Graph, Node
from onednn_ops.compiler.passes.epilogues import ACTIVATING, activation_of, rank_of
from onednn_ops.compiler.passes.integer_weights import from_file
from onednn_ops.compiler.passes.rewrite import (
    Match,
    NoMatch,
    Replacement,
    Rule,
    as_constant,
    as_shaped,
    as_value,
    require,
    rewrite,
)
from onednn_ops.core.op import Op
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.integer_products import (
    BIAS,
    INTEGER_CONV,
    INTEGER_LINEAR,
    RESIDUAL,
    SCALE,
    UNFINISHED,
)
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.pooling import MAX_POOL
from onednn_ops.ops.quantising import DEQUANTISE, QUANTISE, SNAP
from onednn_ops.ops.views import BROADCAST, PERMUTE, RESHAPE

ANY_USES = 1 << 30


class Weights(NamedTuple):
    """Integers with their scales and zero points, which are broadcast to the same shape."""

    codes: Array
    scales: Array
    zeros: Array


def stored_weights(m: Match, value: Argument) -> Weights:
    node = m.take(value, DEQUANTISE, PERMUTE, RESHAPE, uses=ANY_USES)
    if node.op is DEQUANTISE:
        return Weights(*np.broadcast_arrays(*map(as_constant, node.args)))
    return Weights(*(node.op(x, **node.attrs) for x in stored_weights(m, node.args[0])))


def _by_output(values: Array, axis: int) -> Array:
    """The one value that each output has, or that all have."""
    rows = np.moveaxis(values, axis, 0)
    require(
        rows.size
        and not any(s for s, n in zip(rows.strides[1:], rows.shape[1:], strict=True) if n > 1)
    )
    first = rows.flat[:: rows[0].size]
    return first if rows.strides[0] else first[:1].reshape(())


def _product_of_bytes(m: Match, root: Node) -> Replacement:
    x, x_scale, x_zero = m.take(root.args[0], DEQUANTISE, uses=ANY_USES).args
    w, axis = stored_weights(m, root.args[1]), 0 if root.op is CONV else 1
    require(rank_of(x_scale) == rank_of(x_zero) == 0)
    require(getattr(x_zero, "known_dtype", None) in BYTES or as_constant(x_zero).dtype in BYTES)
    require(w.codes.dtype in BYTES and (root.op is CONV or w.codes.ndim == 2))
    scale, w_zero = m.add(MULTIPLY, x_scale, _by_output(w.scales, axis)), _by_output(w.zeros, axis)
    operands = [x, w.codes, x_zero, w_zero if w_zero.any() or w_zero.dtype != I8 else None, scale]
    if root.op is MATMUL:
        return INTEGER_LINEAR, [*operands, None, None], UNFINISHED
    attrs = {**root.attrs}
    require(not (attrs.pop("channels_last") or attrs.pop("activation")) and root.args[3] is None)
    return INTEGER_CONV, [*operands, root.args[2], None], attrs | UNFINISHED


def _product_by_codes(m: Match, root: Node) -> Replacement:
    x = as_value(root.args[0])
    return MATMUL, [x, from_file(*stored_weights(m, root.args[1]))], {}


def _rows_of_table(m: Match, root: Node) -> Replacement:
    """Only the rows that are asked for are widened."""
    table, *grid = map(as_constant, m.take(root.args[0], DEQUANTISE, uses=ANY_USES).args)
    require(root.attrs["axis"] == 0 and table.dtype in BYTES)
    parts = (
        m.add(TAKE, x, root.args[1], axis=0) if x.ndim == table.ndim else x for x in (table, *grid)
    )
    return DEQUANTISE, [*parts], {}


def find_products(graph: Graph) -> None:
    rules: dict[Op, list[Rule]] = {
        MATMUL: [_product_of_bytes, _product_by_codes],
        CONV: [_product_of_bytes],
        TAKE: [_rows_of_table],
    }
    rewrite(graph, rules, keeps_dtype=False)


def _grid_of(node: Node) -> Grid:
    """That of a call of QUANTISE or DEQUANTISE."""
    scale, zero = map(as_constant, node.args[1:])
    require(scale.ndim == zero.ndim == 0 and zero.dtype in BYTES and 0 < scale < np.inf)
    return Grid(float(scale), int(zero), zero.dtype)


def _moved_as_bytes(m: Match, root: Node) -> Replacement:
    """Values that come from a grid, are only picked or moved, and go back to it."""
    grid = _grid_of(root)

    def as_bytes(value: Argument) -> Argument:
        if not (source := as_value(value).node):
            raise NoMatch
        if source.op is DEQUANTISE:
            require(_grid_of(m.take(value, DEQUANTISE, uses=ANY_USES)) == grid)
            return source.args[0]
        require(source.op.view or source.op in (MAX_POOL, TAKE, CONCATENATE))
        count = len(source.args) if source.op is CONCATENATE else 1
        m.take(value, source.op)
        moved = map(as_bytes, source.args[:count])
        return m.add(source.op, *moved, *source.args[count:], **source.attrs)

    return RESHAPE, [as_bytes(root.args[0])], {"shape": root.outputs[0].shape}


def _open(m: Match, value: Argument, *later: str) -> Node:
    """A scaled integer product that has none of the `later` parts of its ending yet."""
    node = m.take(value, INTEGER_LINEAR, INTEGER_CONV)
    parts = node.attrs | {"bias": node.args[BIAS], "residual": node.args[RESIDUAL]}
    require(node.args[SCALE] is not None and all(parts[name] is None for name in later))
    return node


def _with(node: Node, place: int, operand: Argument, **attrs: Grid | None) -> Replacement:
    return node.op, [*node.args[:place], operand, *node.args[place + 1 :]], node.attrs | attrs


def _along_outputs(m: Match, node: Node, operand: Argument) -> Argument:
    """What broadcasts against the product as one fp32 number for each output, as a vector."""
    x, y = as_shaped(operand), node.outputs[0]
    trailing = y.ndim - 2 if node.op is INTEGER_CONV else 0
    wanted = (*[1] * y.ndim, y.shape[-1 - trailing], *[1] * trailing)
    require(x.dtype == F32 and trailing < x.ndim <= y.ndim and all_same(x.shape, wanted[-x.ndim :]))
    return m.add(RESHAPE, x, shape=(x.size,))


def _scaled(m: Match, root: Node) -> Replacement:
    def attempt(y: Argument, scale: Argument) -> Replacement:
        node = m.take(m.take(y, ASTYPE).args[0], INTEGER_LINEAR, INTEGER_CONV)
        require(
            node.outputs[0].dtype == INT32 and as_value(y).dtype == as_shaped(scale).dtype == F32
        )
        require(all_same(node.outputs[0].shape, root.outputs[0].shape))
        single = all_same(as_shaped(scale).shape, (1,) * as_shaped(scale).ndim)
        return _with(node, SCALE, scale if single else _along_outputs(m, node, scale))

    return m.either(root, attempt)


def _biased(m: Match, root: Node) -> Replacement:
    def attempt(y: Argument, bias: Argument) -> Replacement:
        node = _open(m, y, "bias", "between", "residual", "activation", "grid")
        return _with(node, BIAS, _along_outputs(m, node, bias))

    return m.either(root, attempt)


def _through_grid(m: Match, back: Node) -> Replacement:
    """A product whose bytes are only widened again."""
    node = _open(m, back.args[0], "between", "residual", "activation")
    require(node.attrs["grid"] == _grid_of(back))
    return node.op, node.args, node.attrs | {"between": node.attrs["grid"], "grid": None}


def _summed(m: Match, root: Node) -> Replacement:
    shape = root.outputs[0].shape

    def attempt(y: Argument, addend: Argument) -> Replacement:
        require(
            all_same(as_value(y).shape, shape)
            and as_shaped(addend).dtype == F32
            and y is not addend
        )
        if m.peek(y, DEQUANTISE):
            op, args, attrs = _through_grid(m, m.take(y, DEQUANTISE))
        else:
            node = _open(m, y, "residual", "activation", "grid")
            op, args, attrs = node.op, node.args, node.attrs
        grid = None
        if (source := m.peek(addend, DEQUANTISE, uses=ANY_USES)) and _has_grid(source):
            addend, grid = m.take(addend, DEQUANTISE, uses=ANY_USES).args[0], _grid_of(source)
        if not all_same(as_shaped(addend).shape, shape):
            require(op is INTEGER_LINEAR and all_same(as_shaped(addend).shape, shape[-1:]))
            addend = m.add(BROADCAST, addend, shape=shape)
        return op, [*args[:RESIDUAL], addend], {**attrs, "residual_grid": grid}

    return m.either(root, attempt)


def _has_grid(node: Node) -> bool:
    try:
        _grid_of(node)
    except NoMatch:
        return False
    return True


def _activated(m: Match, root: Node) -> Replacement:
    node = _open(m, root.args[0], "activation", "grid")
    require(root.outputs[0].dtype == F32 and root.outputs[0].ndim == node.outputs[0].ndim)
    return node.op, node.args, node.attrs | {"activation": activation_of(m, root)}


def _quantised(m: Match, root: Node) -> Replacement:
    node = _open(m, root.args[0], "grid")
    return node.op, node.args, node.attrs | {"grid": _grid_of(root)}


def _snapped(m: Match, root: Node) -> Replacement:
    there = m.take(root.args[0], QUANTISE)
    require((grid := _grid_of(root)) == _grid_of(there))
    return SNAP, there.args[:1], {"grid": grid}


_ENDINGS: dict[Op, list[Rule]] = {
    MULTIPLY: [_scaled],
    ADD: [_biased, _summed],
    QUANTISE: [_quantised],
    **{op: [_activated] for op in ACTIVATING},
}


def fuse_endings(graph: Graph) -> None:
    """Bytes are kept where they can be, and only what is left is rounded in fp32."""
    if any(node.op in (QUANTISE, INTEGER_LINEAR, INTEGER_CONV) for node in graph.nodes):
        for rules in (
            {QUANTISE: [_moved_as_bytes]},
            _ENDINGS,
            {DEQUANTISE: [_through_grid, _snapped]},
        ):
            rewrite(graph, rules, keeps_dtype=False)
