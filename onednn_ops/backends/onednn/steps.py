"""Adds primitives to a plan, and supplies their weights in the layouts that they choose."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onednn_ops.backends.onednn.memory import AT_RUN_TIME, Layout, Memory, api, memory, strided
from onednn_ops.backends.onednn.primitive import Appended, Offer, Primitive, Request, is_reference
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import U8, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, hint, map_sizes, sizes_in, with_values
from onednn_ops.base.spec import Ints
from onednn_ops.runtime import extension
from onednn_ops.runtime.builder import Builder, Step
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.tensor import Tensor

# Items of work below which starting a team costs more than it saves.
PARALLEL_WORK = 1 << 14
# Frozen weights that a layout pads to more than this many times their size are not held in it.
MOST_GROWTH = 1.25


class Relaid(NamedTuple):
    """Weights, for a primitive that chooses their layout. Frozen ones are laid out once."""

    tensor: Tensor


# By oneDNN's names for them, or for a post-op by its number.
Operands = Mapping[str | int, Tensor | Relaid | None]


def _argument_id(role: str | int) -> int:
    if isinstance(role, str):
        return sum(getattr(api, f"DNNL_ARG_{part}") for part in role.split("|"))
    return api.DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE * (role + 1) | api.DNNL_ARG_SRC_1


def _any_name(name: str) -> bool:
    return True


class Call(NamedTuple):
    """A primitive and its operands. Its sizes may be symbolic.

    `args` are as in `Request`. `accepts` is asked about the implementation, by its name. A call
    that goes `by_image` describes one image in its `args`, and is run on each in turn.
    """

    kind: str
    args: tuple[Hashable, ...]
    operands: Operands
    work: Dim = 0
    accepts: Callable[[str], bool] = _any_name
    post_ops: tuple[Appended, ...] = ()
    by_image: bool = False

    def offer(self, b: Builder) -> Offer:
        """For the sizes of the call being planned."""
        return _checked(self._recipe(b))

    def emit(self, b: Builder) -> None:
        """The primitive is chosen again whenever a call brings new sizes."""
        recipe, (given, relaid) = self._recipe(b), self._sorted()
        offer, tensors, frozen = _checked(recipe), list[Tensor | None](given.values()), []
        if all(can_hold(w, offer.layouts[argument]) for argument, w in relaid.items()):
            for argument, w in relaid.items():
                frozen.append(partial(_in_layout, w.frozen, map_sizes(int, memory(w)), argument))
                tensors.append(None)
        elif b.only_fast and any(w.frozen for w in relaid.values()):
            raise Refusal("oneDNN would pad the weights, and so lay them out on every call")
        else:  # the step before has to know the layout, and that may change with the sizes
            recipe = map_sizes(int, recipe)
            tensors += [_relay(b, w, offer.layouts[argument]) for argument, w in relaid.items()]
        sizes, choose = sizes_in(recipe), _Chooser(recipe, frozen)
        if not b.guarding:
            choose(tuple(map(hint, sizes)))
        # Only the bias and the scales are vectors.
        batched = sum(1 << i for i, t in enumerate(given.values()) if self.by_image and t.ndim > 1)
        b.steps.append(
            Step(extension.lib.K_ONEDNN, offer.name, tensors, choose, sizes, batched=batched)
        )

    def scaled(self, scales: Tensor) -> "Call":
        """With the sums of each output multiplied by one of these, before the bias is added."""
        src, w = self.operands["SRC"], self.operands["WEIGHTS"]
        assert isinstance(src, Tensor) and isinstance(w, Relaid)
        mask = 0b10 if self.kind == "matmul" else 0b11 if w.tensor.ndim > src.ndim else 0b1
        operands = {**self.operands, "ATTR_SCALES|WEIGHTS": scales}
        return self._replace(operands=operands, post_ops=(("scales", mask), *self.post_ops))

    def describe(self, t: Tensor) -> Memory:
        return memory(t.narrow(0, 0, 1) if self.by_image else t)

    def _sorted(self) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        items = [(_argument_id(role), t) for role, t in self.operands.items() if t]
        given = {i: t for i, t in items if isinstance(t, Tensor)}
        return given, {i: t.tensor for i, t in items if isinstance(t, Relaid)}

    def _recipe(self, b: Builder) -> "_Recipe":
        given, relaid = self._sorted()
        request = Request(self.kind, self.args, (*given, *relaid), self.post_ops, b.threads)
        # Asking `==` of a symbolic size would record a guard.
        shapes = (arg.shape for arg in self.args if isinstance(arg, Memory))
        is_open = any(n is AT_RUN_TIME for shape in shapes for n in shape)
        scales = given.get(_argument_id("ATTR_SCALES|WEIGHTS"))  # no query describes these
        own = given if is_open else {i: t for i, t in given.items() if t is scales}
        memories = tuple((i, memory(t)) for i, t in own.items())
        work = self.work or given[api.DNNL_ARG_SRC].size
        return _Recipe(request, memories, work, self.accepts, b.only_fast)


class _Recipe(NamedTuple):
    request: Request
    memories: tuple[tuple[int, Memory], ...]
    work: Dim
    accepts: Callable[[str], bool]
    only_fast: bool

    def _request(self) -> Request:
        return self.request if self.work >= PARALLEL_WORK else self.request._replace(team=1)

    def offer(self) -> Offer:
        offer = self._request().offer()
        if (self.only_fast and is_reference(offer.name)) or not self.accepts(offer.name):
            raise Refusal(f"oneDNN offers only {offer.name}")
        return offer

    def primitive(self) -> Primitive:
        return self._request().primitive(self.memories)


def _checked(recipe: _Recipe) -> Offer:
    try:
        return map_sizes(hint, recipe).offer()
    except Refusal:
        map_sizes(int, recipe)  # oneDNN may take other sizes, so they get a plan of their own
        raise


class _Chooser:
    """Gives C a step's primitive and weights for some sizes, or None if oneDNN refuses those."""

    def __init__(self, recipe: _Recipe, frozen: Sequence[Callable[[Offer], Array]]) -> None:
        self._recipe, self._frozen = recipe, frozen
        self._seen = Cache(64)  # of primitives, the cache and the latest choice keep some alive
        self._latest: Primitive | None = None

    def __call__(self, sizes: Ints) -> tuple[int, list[int], object] | None:
        known, offer = self._seen.get(sizes, (None, None))
        try:
            if not (primitive := known and known()):
                recipe = with_values(self._recipe, sizes)
                offer, primitive = recipe.offer(), recipe.primitive()
                self._seen.put(sizes, (weakref.ref(primitive), offer))
            weights = [supply(offer) for supply in self._frozen]
        except Refusal:
            return None
        self._latest = primitive
        addresses = [array.__array_interface__["data"][0] for array in weights]
        return extension.address_of(primitive.params), addresses, (primitive, weights)


def can_hold(w: Tensor, layout: Layout) -> bool:
    if not (w.frozen and layout.is_blocked):
        return False
    return layout.nbytes <= MOST_GROWTH * int(w.size) * w.dtype.itemsize


def _relay(b: Builder, w: Tensor, layout: Layout) -> Tensor:
    out = b.empty((layout.nbytes,), U8)
    Call("reorder", (memory(w), layout), {"SRC": w, "DST": out}).emit(b)
    return out


def _in_layout(w: Packed | None, view: Memory, argument: int, offer: Offer) -> Array:
    """`view` is how the primitive sees the weights."""
    assert w and view.strides
    layout, shape = offer.layouts[argument], w.shape
    seen = partial(strided, shape=view.shape, strides=view.strides)

    def make(array: Array) -> Array:
        values = seen(np.ascontiguousarray(array)).view(array.dtype)
        return layout.blocks(values.ndim).lay_out(values)

    def undo(made: Array) -> Array:
        array = np.empty(shape, made.dtype)
        values = seen(array).view(made.dtype)
        values[...] = layout.blocks(values.ndim).values(made, values.shape)
        return array

    return w.layout((layout, view), make, undo)
