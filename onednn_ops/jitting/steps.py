"""NumPy's calls as nodes of a graph: our operators where there is a rule, and else NumPy itself."""

import operator
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import BF16, C128, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, Size, hint
from onednn_ops.base.spec import Ints, Shape, Spec, inverse, permutation
from onednn_ops.compiler.chains import link_of
from onednn_ops.compiler.graph import Graph, NotYetKnown, Value
from onednn_ops.core.op import Op
from onednn_ops.jitting.cells import compact
from onednn_ops.numpy_rules import Rule
from onednn_ops.numpy_rules.elementwise import any_ufunc
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.numpy_rules.selections import Selection
from onednn_ops.ops.buffers import EMPTY
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, UPDATE, Key, composed
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import TYPES, Tensor

Layout = tuple[Shape, DType, Ints | None]  # and the order of its axes in memory
# An array whose shape depends on data. Only NumPy's steps read it.
RAGGED: Layout = (), np.dtype(object), None
LAZY_ZEROS = 32 << 20  # from so many bytes, malloc maps fresh pages
NO_ARGUMENTS, TWO_ARGUMENTS = (trees.flatten((args, {}))[1] for args in ((), (0, 0)))


class Traits(NamedTuple):
    """Those of a step in NumPy."""

    why: str
    fails: bool = False
    writes: bool = False  # to its first argument
    copies: bool = False  # it gives a view, which a plan has to copy


def order_of(x: Array) -> Ints | None:
    if x.flags.c_contiguous or 0 in x.strides:
        return None
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def by_rule(
    graph: Graph, function: Function, rule: Rule, args: Any, kwargs: Any, results: Sequence[Array]
) -> list[Any]:
    """The symbols of a call's results, in operators that have kernels; or else a Refusal."""
    mark = len(graph.nodes)
    try:
        if type(function) is np.ufunc and not rule.translation:
            made = trees.flatten(any_ufunc(function, *args, **kwargs))[0]
        else:
            made = trees.flatten(rule.translate(args, kwargs))[0]
        dtypes = {x.dtype for node in graph.nodes[mark:] for x in (*node.inputs, *node.outputs)}
        exotic = C128 in dtypes or not dtypes <= {*TYPES}
        needs_kernels = isinstance(rule.function, str | np.ufunc) or rule.total
        for node in graph.nodes[mark:] if needs_kernels else ():
            (y,), op = node.outputs, node.op
            served = link_of(node, y.dtype) if op.formula else op.moves or op.host or not exotic
            if not served:
                raise Refusal(f"we have no kernel for it in {y.dtype}")
        specs = [(tuple(map(hint, x.shape)), x.dtype) for x in made]
        if specs != (wanted := [(y.shape, y.dtype) for y in results]):
            if BF16 in dtypes:
                raise Refusal("NumPy's result does not follow the rule for bf16")
            raise RuntimeError(f"it gives {specs}, and NumPy gives {wanted}")
    except (Refusal, NotYetKnown) as refusal:
        del graph.nodes[mark:]
        raise Refusal(str(refusal)) from None
    return made


@lru_cache(maxsize=512)
def _numpy_op(name: str, results: int, traits: Traits) -> Op:
    def infer(*specs: Spec, code: Function, layouts: Sequence[Layout]) -> tuple[Spec, ...]:
        return tuple(Spec(shape, dtype) for shape, dtype, _ in layouts)

    def host(
        b: Builder, out: object, *tensors: Tensor, code: Function, layouts: Sequence[Layout]
    ) -> tuple[Tensor, ...]:
        return tuple(b.emit_host(code, tensors, results=layouts))

    def in_place(b: Builder, *tensors: Tensor, code: Function, layouts: Sequence[Layout]) -> None:
        b.emit_host(code, tensors)

    lowering: dict[str, Any] = {"in_place": in_place} if traits.writes else {"host": host}
    lowering |= {"fails": traits.fails, "remark": traits.why, "moves": traits.copies}
    return Op(name, infer, results=results, listed=False, varies=True, **lowering)


@lru_cache(maxsize=512)
def _caller(structure: Hashable, readings: tuple[str | None, ...], many: bool) -> Function:
    """Writes the call out, so that a step spends no time on putting its arguments together."""
    texts = iter(f"x{i}{reading or ''}" for i, reading in enumerate(readings))
    scope: dict[str, Any] = {"flatten": trees.flatten, "unflatten": trees.unflatten}

    def text(part: Any) -> str:
        if part is None:
            return next(texts)
        if part[0] in (list, tuple):
            return ("[{}]" if part[0] is list else "({})").format(
                "".join(f"{text(x)}, " for x in part[2])
            )
        scope[name := f"form{len(scope)}"] = (*part[:2], (None,) * len(part[2]))
        return f"unflatten({name}, [{', '.join(map(text, part[2]))}])"

    args, (_, keywords, values) = structure[2]  # type: ignore[index]
    listed = [
        *map(text, args[2]),
        *(
            f"**{{{k!r}: {text(x)}}}" if not k.isidentifier() else f"{k}={text(x)}"
            for k, x in zip(keywords, values, strict=True)
        ),
    ]
    call = f"flatten(f({', '.join(listed)}))[0]" if many else f"f({', '.join(listed)})"
    fixed, fed = (
        [f"x{i}" for i, r in enumerate(readings) if (r is None) is own] for own in (True, False)
    )
    return eval(f"lambda {', '.join(['f', *fixed])}: lambda {', '.join(fed)}: {call}", scope)


def in_numpy(
    graph: Graph,
    function: Function,
    structure: Hashable,
    symbols: Sequence[Any],
    readings: Sequence[str | None],
    layouts: Sequence[Layout],
    traits: Traits,
) -> Sequence[Value]:
    """A step that calls the function on every run.

    `readings` say how each symbol's array becomes an argument, and are None for constants.
    """
    pairs = [*zip(symbols, readings, strict=True)]
    caller = _caller(structure, (*readings,), len(layouts) > 1)
    code = caller(function, *(x for x, reading in pairs if reading is None))
    name = getattr(getattr(function, "func", function), "__name__", "numpy")
    op = _numpy_op(name, len(layouts), traits)
    inputs = [x for x, reading in pairs if reading is not None]
    graph.nodes.append(node := graph.node(op, inputs, {"code": code, "layouts": (*layouts,)}))
    return node.outputs


def guessed(y: Any, sizes: Sequence[Dim]) -> Layout:
    """Where a length is that of an operand, it is taken to follow it. Each run checks that."""
    known = {n.hint: n for n in reversed(sizes) if isinstance(n, Size) and n.hint > 1}
    return tuple(known.get(n, n) for n in y.shape), y.dtype, order_of(y)


def lifted(graph: Graph, x: Any) -> Value:
    if type(x) is Value:
        return x
    return graph.add(BROADCAST, [np.asarray(x)], {"shape": x.shape}, x.dtype, x.shape)


def buffer(graph: Graph, x: Array, blank: bool) -> Value:
    """A constant that is about to be written to, in memory laid out as its own is."""
    values = x if blank else compact(x)
    if not blank and any(values.strides):
        return lifted(graph, values)
    if x.nbytes >= LAZY_ZEROS and not (blank or values.flat[0].tobytes().strip(b"\0")):
        zeros = partial(np.zeros, x.shape, x.dtype)
        traits = Traits("the system zeroes only the pages that are used")
        return in_numpy(graph, zeros, NO_ARGUMENTS, [], [], [(x.shape, x.dtype, None)], traits)[0]
    attrs = {"shape": x.shape, "dtype": x.dtype, "order": order_of(x)}
    empty = graph.add(EMPTY, [], attrs, x.dtype, x.shape)
    return empty if blank else graph.add(UPDATE, [empty, values], {"key": ()}, x.dtype, x.shape)


def written_back(graph: Graph, view: Value, root: Value, new: Value) -> Value | None:
    """The root after its view has taken new values; None if the view cannot be undone."""
    key: Key | None = None  # where in `view` the new values go, unless they are all of it
    values: Any = new
    if view is not root and (node := new.node) and node.op is UPDATE and node.args[0] is view:
        key, values = node.attrs["key"], node.args[1]

    def whole(x: Value) -> Any:
        if key is None:
            return values
        return graph.add(UPDATE, [x, values], {"key": key}, x.dtype, x.shape)

    while view is not root:
        node = view.node
        if node is None or node.op not in (INDEX, PERMUTE, RESHAPE) or not node.inputs:
            return None
        (source,), attrs = node.inputs, node.attrs
        if node.op is INDEX:  # one update of the whole spares a copy of the part
            both = None if key is None else composed(source.shape, attrs["key"], key)
            values, key = (whole(view), attrs["key"]) if both is None else (values, both)
        else:
            back = {"shape": source.shape}
            if node.op is PERMUTE:
                back = {"axes": inverse(permutation(attrs["axes"], source.ndim))}
            values, key = graph.add(node.op, [whole(view)], back, source.dtype, source.shape), None
        view = source
    return whole(root)


def as_array(graph: Graph, x: Any) -> Any:
    """A selection as the array that NumPy picks; anything else as it is."""
    if type(x) is not Selection:
        return x
    if x.picked is None:
        operands, traits = [lifted(graph, x.whole), x.mask], Traits("its shape depends on data")
        (x.picked,) = in_numpy(
            graph, operator.getitem, TWO_ARGUMENTS, operands, ["", ""], [RAGGED], traits
        )
    return x.picked
