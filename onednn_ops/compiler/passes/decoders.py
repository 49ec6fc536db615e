"""Recognises rotary embeddings and grouped attention, as language models' exporters write them."""

from onednn_ops.base.layouts import last_two_swapped
from onednn_ops.base.sizes import Dim, all_same, same
from onednn_ops.base.spec import permutation
from onednn_ops.compiler.graph import Argument, Graph, Node, Value
from onednn_ops.compiler.passes.rewrite import Match, Replacement, as_value, require, rewrite
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, NEGATIVE
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.rotary import ROTARY
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, runs


def _transposed(m: Match, value: Argument) -> Value:
    """The stack of matrices whose transposes these are."""
    node = m.take(value, PERMUTE)
    x = as_value(node.args[0])
    require(x.ndim > 1 and permutation(node.attrs["axes"], x.ndim) == last_two_swapped(x.ndim))
    return x


def _regrouped_transpose(m: Match, root: Node) -> Replacement:
    """A stack that is flattened only to be transposed."""
    flat = _transposed(m, root.args[0])
    x = as_value(m.take(flat, RESHAPE).args[0])
    require(x.ndim > 1 and all_same(x.shape[-2:], flat.shape[-2:]))
    axes = last_two_swapped(x.ndim)
    require(all_same([x.shape[axis] for axis in axes], root.outputs[0].shape))
    return PERMUTE, [x], {"axes": axes}


def straighten_views(graph: Graph) -> None:
    rewrite(graph, {RESHAPE: [_regrouped_transpose]})


def _half(m: Match, value: Argument, which: int) -> Value:
    """The array of whose last axis this is the first (0) or the second (1) half."""
    node = m.take(value, INDEX)
    x, half = as_value(node.args[0]), node.outputs[0].shape
    require(half and all_same(x.shape, (*half[:-1], 2 * half[-1])))
    found = [*runs(x.shape, node.attrs["key"])]
    require([(run.axis, run.step) for run in found] == [(axis, 1) for axis in range(x.ndim)])
    require(same(found[-1].start, which * half[-1]))
    return x


def _rotary(m: Match, root: Node) -> Replacement:
    """x * cos + concatenate([-second half of x, first half of x]) * sin."""

    def turned(joined: Argument, sin: Argument) -> tuple[Value, Argument]:
        node = m.take(joined, CONCATENATE)
        require(len(node.args) == 2 and node.attrs["axis"] in (-1, node.outputs[0].ndim - 1))
        x = _half(m, node.args[1], 0)
        require(_half(m, m.take(node.args[0], NEGATIVE).args[0], 1) is x)
        return x, sin

    def attempt(plain: Argument, other: Argument) -> Replacement:
        x, sin = m.either(m.take(other, MULTIPLY), turned)
        first, second = m.take(plain, MULTIPLY).args
        require(first is x or second is x)
        operands = [x, second if first is x else first, sin]
        require(all(m.is_array(each, x.dtype) for each in operands) and x.dtype.itemsize == 4)
        require(all_same(x.shape, root.outputs[0].shape))
        return ROTARY, operands, {}

    return m.either(root, attempt)


def _unrepeated(m: Match, value: Argument) -> tuple[Value, Dim]:
    """(..., heads, 1, rows, columns), for a value that has each head several times in a row."""
    spread = as_value(m.take(value, RESHAPE).args[0])
    require(spread.ndim > 3)
    *batch, heads, times, rows, columns = spread.shape
    require(all_same(as_value(value).shape, (*batch, heads * times, rows, columns)))
    x = as_value(m.take(spread, BROADCAST).args[0])
    require(all_same(x.shape, (*batch, heads, 1, rows, columns)))
    return x, times


def _grouped_attention(m: Match, root: Node) -> Replacement:
    """Each group of queries gets an axis of its own, along which keys and values broadcast."""
    q, mask, shape = as_value(root.args[0]), root.args[3], root.outputs[0].shape
    (k, times), (v, same_times) = (
        _unrepeated(m, _transposed(m, root.args[1])),
        _unrepeated(m, root.args[2]),
    )
    require(same(times, same_times) and all_same(k.shape[:-2], v.shape[:-2]))
    require(root.attrs["axis"] in (-1, (-1,), q.ndim - 1, (q.ndim - 1,)))
    heads = k.shape[-4]
    require(q.ndim == len(shape) == k.ndim - 1 and same(q.shape[-3], heads * times))

    def in_groups(x: Argument) -> Argument:
        if not m.is_array(x) or x.ndim < 3:
            return x
        groups = (1, 1) if same(x.shape[-3], 1) else (heads, times)
        return m.add(RESHAPE, x, shape=(*x.shape[:-3], *groups, *x.shape[-2:]))

    keys = m.add(PERMUTE, k, axes=last_two_swapped(k.ndim))
    y = m.add(ATTENTION, in_groups(q), keys, v, in_groups(mask), **{**root.attrs, "axis": -1})
    return RESHAPE, [y], {"shape": shape}


def recognise(graph: Graph) -> None:
    if any(node.op in (CONCATENATE, ATTENTION) for node in graph.nodes):
        rewrite(graph, {ADD: [_rotary], ATTENTION: [_grouped_attention]})
