"""Awkward cases derived from one example, smaller forms of a case, and a case as source code."""

import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, F64, Array
from onednn_ops.testing import forms
from onednn_ops.testing.subject import is_array, is_float_array

KINDS = ("layouts", "sizes", "nan", "inf", "large", "tiny")
# Unaligned and big-endian memory are left out: few kernels claim them, and some would crash.
# The forms in which a kernel that ignores strides would read out of bounds come last.
LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": lambda x: x.copy(),
    **{name: forms.MEMORY_FORMS[name] for name in ("transposed", "sliced", "row-sliced")},
    "channels-last": forms.channels_last,
    **{name: forms.MEMORY_FORMS[name] for name in ("read-only", "odd unit strides", "reversed")},
    "broadcast": forms.broadcast,
}
MOST_ITEMS = 1 << 16  # that a resized input may have, unless the example is about as large

Axes = tuple[tuple[int, int], ...]  # (input, axis) pairs that must keep one length


class Case(NamedTuple):
    kind: str
    label: str
    values: list[Any]
    layout: str = ""
    laid_out: Collection[int] = ()

    def inputs(self) -> list[Any]:
        return [
            LAYOUTS[self.layout](x) if i in self.laid_out else x for i, x in enumerate(self.values)
        ]


def _linked_axes(values: Sequence[Any]) -> dict[Axes, int]:
    """Guesses at which axes go together, with their length: all of one length, or aligned ones."""
    groups: dict[Any, list[tuple[int, int]]] = {}
    for i, x in enumerate(values):
        for axis, length in enumerate(x.shape if is_array(x) else ()):
            if length > 1:
                groups.setdefault((length,), []).append((i, axis))
                groups.setdefault((length, axis - x.ndim), []).append((i, axis))
    return {tuple(axes): key[0] for key, axes in groups.items()}


def _resized(x: Array, shape: Sequence[int], rng: np.random.Generator) -> Array:
    """New items are drawn from the old, so that they stay in the function's domain."""
    grows = any(new > old for new, old in zip(shape, x.shape, strict=True))
    if grows and x.size:
        return x.ravel()[rng.integers(x.size, size=tuple(shape))]
    corner: Any = (*map(slice, shape), ...)
    return x[corner].copy()


def _sizes(values: list[Any], rng: np.random.Generator) -> Iterator[Case]:
    linked = _linked_axes(values)
    every = tuple(pair for axes in linked for pair in axes)
    changes = [(axes, new) for axes, n in linked.items() for new in (1, 3, n + 1 | 1, 67, 1031)]
    seen = [[x.shape for x in values if is_array(x)]]
    most = max([MOST_ITEMS, *(1.2 * math.prod(shape) for shape in seen[0])])
    for axes, new in [*changes, (every, 1), (every, 7)]:
        shapes = {
            i: tuple(new if (i, axis) in axes else n for axis, n in enumerate(x.shape))
            for i, x in enumerate(values)
            if is_array(x)
        }
        if [*shapes.values()] in seen or max(map(math.prod, shapes.values())) > most:
            continue
        seen.append([*shapes.values()])
        resized = [_resized(x, shapes[i], rng) if i in shapes else x for i, x in enumerate(values)]
        yield Case("sizes", f"shapes {', '.join(map(str, seen[-1]))}", resized)


def _special(values: list[Any], rng: np.random.Generator) -> Iterator[Case]:
    floats = [i for i, x in enumerate(values) if is_float_array(x) and x.size]
    for kind, value in ("nan", np.nan), ("inf", np.inf), ("inf", -np.inf):
        for i in floats:
            # A maximum may keep a NaN from one position only.
            for place in {0, int(rng.integers(values[i].size)), values[i].size - 1}:
                x = values[i].copy()
                x.flat[place] = value
                yield Case(kind, f"{value} in input {i}", [*values[:i], x, *values[i + 1 :]])
    for kind, label, factor, offset in [
        ("large", "values times 100", 100, 0),
        ("large", "values plus 10000", 1, 1e4),
        ("large", "values times 1e6", 1e6, 0),
        ("tiny", "values times 1e-3", 1e-3, 0),
        ("tiny", "values times 1e-10", 1e-10, 0),
        ("tiny", "some values zero", None, 0),
    ]:
        changed = list(values)
        for i in floats:
            x = values[i].astype(F64) * (factor or rng.integers(2, size=values[i].shape)) + offset
            with np.errstate(over="ignore"):
                changed[i] = np.asarray(x).astype(values[i].dtype)
        if floats and all(np.isinf(changed[i]).sum() == np.isinf(values[i]).sum() for i in floats):
            yield Case(kind, label, changed)


def derived(values: list[Any], rng: np.random.Generator) -> Iterator[Case]:
    arrays = [i for i, x in enumerate(values) if is_array(x)]
    for layout in LAYOUTS:
        for which in [arrays, *([i] for i in arrays if len(arrays) > 1)]:
            label = f"{layout} input {', '.join(map(str, which))}"
            yield Case("layouts", label, values, layout, which)
    if arrays:
        yield from _sizes(values, rng)
    yield from _special(values, rng)


def smaller(case: Case) -> Iterator[Case]:
    """The case with some axes cut, halves first."""
    linked = _linked_axes(case.values)
    for halve in True, False:
        for axes, n in linked.items():
            cut = n // 2 if halve else 1
            for part in slice(n - cut), slice(cut, n):
                values = list(case.values)
                for i, axis in axes:
                    values[i] = values[i][(*[slice(None)] * axis, part)].copy(order="K")
                yield case._replace(values=values)


def _literal(x: Array) -> str:
    dtype = "ml_dtypes.bfloat16" if x.dtype == BF16 else repr(str(x.dtype))
    plain = x.astype(F32) if x.dtype == BF16 else x
    if x.size > 1024:
        with tempfile.NamedTemporaryFile(prefix="failing-", suffix=".npy", delete=False) as file:
            np.save(file, plain)
        return f"np.load({file.name!r}).astype({dtype}, order='C')"
    if not x.size:
        return f"np.empty({x.shape}, {dtype})"
    formatter: Any = {"float_kind": str, "complex_kind": str}
    text = np.array2string(plain, 100, separator=", ", threshold=x.size, formatter=formatter)
    return f"np.array({text}, {dtype})"


def source(inputs: Sequence[Any]) -> str:
    """Code that builds `inputs` again, strides included."""
    lines = ["import numpy as np", "from numpy import inf, nan"]
    if any(is_array(x) and x.dtype == BF16 for x in inputs):
        lines.insert(0, "import ml_dtypes")
    for i, x in enumerate(inputs):
        lines.append(f"x{i} = {_literal(x) if is_array(x) else repr(x)}")
        if is_array(x) and x.size and x.strides != x.copy().strides:
            span, offset = forms.extent(x)
            memory = f"bytearray({span}), offset={offset}, strides={x.strides}"
            lines.append(f"values, x{i} = x{i}, np.ndarray({x.shape}, x{i}.dtype, {memory})")
            lines.append(f"x{i}[...] = values")
        if is_array(x) and not x.flags.writeable:
            lines.append(f"x{i}.flags.writeable = False")
    return "\n".join([*lines, f"inputs = [{', '.join(f'x{i}' for i in range(len(inputs)))}]"])
