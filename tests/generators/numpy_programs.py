"""Seeded NumPy programs, as source text. `numpy_routes` runs and compares them.

A program grows one statement at a time, each tried on sample values. A statement that jumps (a
comparison, a rounding) reads only values that every route must get bit for bit.
"""

import math
import random
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from onednn_ops.base.dtypes import Array

Sizes = tuple[int, int, int]
DTYPES = "float64 float64 float16 int64 int32 uint8 bool"
NUMBERS = ["2", "3", "-1", "0", "1", "0.5", "-1.5", "0.1", "True", "k", "np.float32(1.5)"]
NUMBERS += ["np.float64(0.3)", "np.int64(2)", "300"]

# In a template, `a` is any value and `e` one that no rounding has touched (`a` is then `e` too).
# `b` broadcasts with `a`, and `c` may also be captured or a number. `m` can follow `a @`.
# After the bar: "=" if the result is exact, "~" if it is rounded, "+" if it adds many terms.
_TEMPLATES = {
    ("arithmetic", 6): (
        "{a} {op} {c}|~; {c} {op} {a}|~; np.{arithmetic}({a}, {c})|~; {a} * {n} + {c}|~;"
        "{a} / (abs({b}) + 1)|~; {c} / {e}|~; {a} / 4|~; {a} ** {power}|~; -{a}|=;"
        "abs({a})|=; +{a}|="
    ),
    ("functions", 4): (
        "np.{smooth}({a})|~; np.{smooth}({a})|~; np.exp(-abs({a}))|~; np.log(abs({a}) + 1)|~;"
        "np.{singular}({e})|~; {e} ** {root}|~; special.erf({a})|~; special.expit({a})|~;"
        "special.softmax({a}, axis={axes})|+; np.{extreme}({a}, {c})|=; np.hypot({a}, {c})|~"
    ),
    ("selection", 2): (
        "{e} {compare} {n}|=; np.where({e} {compare} {n}, {b}, {c})|=; np.where({e}, {n}, {b})|=;"
        "np.clip({a}, -1, {n})|=; {a}.clip({n})|=; np.clip({a}, None, {c})|=; np.{jump}({e})|=;"
        "{e} // 2|=; {e} % 3|=; ~({e} > 0) & ({e} < -1)|=; ({e} > 0).astype('{dtype}')|=;"
        "{a}.astype('{floating}')|~; {e}.astype('{floating}', copy=False)|=; {e}[{e} > 0]|=;"
        "np.nan_to_num({e}, posinf=9, neginf=-9).clip(0, 9).astype('{dtype}')|="
    ),
    ("reductions", 3): (
        "{a}.{total}({reduce})|+; np.{total}({a}, {reduce})|+; {a}.{peak}({reduce})|=;"
        "np.{peak}({a}, {reduce})|=; {a} - {a}.{total}(axis={axis}, keepdims=True)|+;"
        "{a}.sum({axes}, dtype='float64')|+; np.linalg.norm({a}, axis={axis})|+;"
        "np.add.reduce({a}, {axis})|+; {e}.{search}(axis={axis})|=; {a}.var({reduce}, ddof=1)|+"
    ),
    ("views", 6): (
        "{a}[{key}]|=; {a}[{key}]|=; {a}[{key}]|=; {a}[{fancy}]|=; {a}.T|=;"
        "{a}.transpose({order})|=; np.transpose({a})|=;"
        "{a}.reshape({shape})|=; {a}.{flat}()|=; np.swapaxes({a}, {axis}, -1)|=; {a}.squeeze()|=;"
        "np.moveaxis({a}, 0, {axis})|=; np.expand_dims({a}, {axis})|=; np.{copy}({a})|=;"
        "np.concatenate([{a}, {b}], axis={axis})|=; np.stack(({a}, {b}), {axis})|=;"
        "np.broadcast_to({a}, (2, *{a}.shape))|=; np.take({a}, [0, -1], axis={axis})|=;"
        "np.array_split({a}, 2, {axis})[1]|=; np.split({a}, [1], {axis})[0]|="
    ),
    ("writes", 3): (
        "{a} {op}= {c}|~; {a} {op}= {c}|~; {a}[{key}] {op}= {n}|~; {a}[{key}] = {n}|=;"
        "{a}[{fancy}] = {n}|=; {a}[{fancy}] += 1|~; {a}[...] = {b}|~; {e}[{e} < 0] = {n}|=;"
        "{a}[1:] += {a}[:-1]|~; {a}[::-1] = {a}|=; {a} /= 2|~; {a}.fill(1)|=; {a}.sort()|=;"
        "{e}[{e}>1] *= 2|=; {a}[::-1][...] = {n}|=; {a}.T[-1] = {a}.T[0]|=; {a}[0][-1:] += 1|~;"
        "np.{arithmetic}({a}, {c}, out={a})|~; np.{smooth}({b}, out={a})|~; np.copyto({a}, {b})|~;"
        "np.clip({a}, 0, 1, out={a})|=; np.add({a}, {c}, out=np.empty_like({a}))|~"
    ),
    ("products", 3): (
        "{a} @ {m}|+; {a} @ {m}|+; np.matmul({a}, {m})|+; np.dot({a}, {m})|+; {a}.dot({m})|+;"
        "np.tensordot({a}, {m}, 1)|+; np.einsum('...j,jk->...k', {a}, {m})|+;"
        "np.einsum('ij,jk->ki', {a}, {m})|+; np.einsum('...i,...i', {a}, {b})|+;"
        "np.tensordot({a}, {b}, ({order},) * 2)|+; np.cross({a}, {b})|+; np.maximum({a} @ {m}, 0)|+"
    ),
    ("others", 3): (
        "np.sort({a}, axis={axis})|=; np.cumsum({a}, axis={axis})|+; np.flip({a}, {axis})|=;"
        "np.roll({a}, 1)|=; np.diff({a})|~; np.tril({a})|=; np.pad({a}, 1)|=; np.tile({a}, 2)|=;"
        "np.roll({a}, {shift}, {axis})|=; np.roll(np.roll({a}, 1, 0), {shift}, -1)|=;"
        "np.triu({a}, {shift})|=; np.hstack([{a}, {b}])|=; np.vstack([{a}, {b}])|=;"
        "np.add.outer({a}[..., 0], {b})|~; np.count_nonzero({e}, axis={axes})|=; {e}.argmax()|=;"
        "{a} / len({a})|~; {a}[: len({a}) // 2]|=; np.arange(len({a})) * 2|=; np.tri(len({a}))|=;"
        "np.full({a}.shape, {n})|=; {e}[{e} > 0].sum()|+;"
        "np.exp({e}[{e} < 0])|~; np.array([{a}, {a}])|=;"
        "{a}.repeat(2, {axis})|=; np.argsort({e}, kind='stable')|=; {a}.diagonal()|=;"
        "np.zeros_like({a})|=; np.ones({a}.shape, {a}.dtype) * {b}|~; np.median({a}, {axis})|~"
    ),
}
_WORDS = {
    "op": "+ - *",
    "compare": "< <= > >= == !=",
    "arithmetic": "add subtract multiply",
    "extreme": "maximum minimum",
    "smooth": "tanh tanh sin cos arctan square negative abs",
    "singular": "exp log sqrt log1p expm1 reciprocal",
    "jump": "floor sign rint isnan isfinite logical_not",
    "shift": "-2 -1 1 3",
    "power": "2 2 3 2.0 1 0",
    "root": "0.5 -1 1.5 -0.5",
    "total": "sum sum mean mean var std",
    "peak": "max min",
    "search": "argmax argmin any all",
    "flat": "ravel flatten copy",
    "copy": "ascontiguousarray copy atleast_2d",
    "floating": "float32 float32 float64 float16",
    "dtype": f"float32 {DTYPES}",
    "n": " ".join(NUMBERS),
}
# How the arguments arrive, and how the results leave.
_SIGNATURES = [
    ("x0, x1, x2, k", "pass", "x0, x1, x2, k"),
    ("x0, rest, k", "x1, x2 = rest", "x0, [x1, x2], k=k"),
    ("p", "x0, (x1, x2), k = p['a'], p['b'], p['k']", "{'a': x0, 'b': (x1, x2), 'k': k}"),
]
_RETURNS = ["{}", "[{}]", "{{'y': ({},), 'none': None, 'n': 3}}"]


class Input(NamedTuple):
    name: str  # x: an argument; c: captured
    shape: tuple[int, ...]
    dtype: str
    layout: str

    def make(self, rng: np.random.Generator, specials: bool) -> Array:
        wide = self.layout == "strided" and self.shape
        shape = (*self.shape[:-1], 2 * self.shape[-1]) if wide else self.shape
        if np.dtype(self.dtype).kind == "f":
            x = np.asarray(rng.standard_normal(shape))
            if specials and x.size:
                x.flat[rng.integers(0, x.size, 3)] = rng.choice([np.nan, np.inf, -np.inf, 0], 3)
        else:
            x = np.asarray(rng.integers(-3 * self.dtype.startswith("int"), 4, shape))
        x = x.astype(self.dtype, "F" if self.layout == "F" else "C")
        return x[..., ::2] if wide else x[::-1] if self.layout == "reversed" and shape else x


class Statement(NamedTuple):
    text: str
    target: str  # the name that it binds or writes through
    rounding: str  # the mark after a template's bar
    reads: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...] = ()
    results: tuple[str, ...] = ()
    signature: tuple[str, str, str] = _SIGNATURES[0]
    returns: str = _RETURNS[0]
    grows: bool = False  # from call to call, every axis that is as long as x0's first

    def values(self, call: int) -> dict[str, Any]:
        """Fresh inputs, which differ from call to call."""
        rng = np.random.default_rng([self.seed, call])
        first, arrays = self.inputs[0].shape[:1], {}
        for x in self.inputs:
            shape = tuple(n + call * (self.grows and (n,) == first) for n in x.shape)
            arrays[x.name] = x._replace(shape=shape).make(rng, specials=self.seed % 7 == call)
        return {**arrays, "k": 0.75 + call * (self.seed % 10 == 0)}

    def source(self, nudged: bool = False) -> str:
        """Defines `f`. It shows `x0` to `entered`, and if `nudged` rounded values to `nudge`."""
        lines = [f"def f({self.signature[0]}):", self.signature[1], "entered(x0)"]
        for text, target, rounding, reads in self.statements:
            lines.append(text)
            if nudged and rounding != "=":
                terms = ", ".join(reads) if rounding == "+" else ""
                lines.append(f"{target} = nudge({target}, [{', '.join(reads)}], [{terms}])")
        lines.append("return " + self.returns.format(", ".join(self.results)))
        return "\n    ".join(line for line in lines if line != "pass")

    def __str__(self) -> str:
        text = self.source()
        used = (
            x for x in self.inputs if text.count(x.name) > (x.name[0] == "x") + (x.name == "x0")
        )
        given = "; ".join(f"{x.name} {x.dtype}{list(x.shape)} {x.layout}" for x in used)
        return f"# seed {self.seed}: {given}\n{text}"


def _room(values: dict[str, Any]) -> int:
    """The most values that any one array may hold."""
    return max(100_000, *(2 * x.size for name, x in values.items() if name[0] != "v"))


class _Blanks(dict[str, Any]):
    """Fills a template's blanks as they are asked for, to suit the value `a`."""

    def __init__(self, rng: random.Random, values: dict[str, Any], a: str) -> None:
        super().__init__(a=a, e=a)
        self.rng, self.live, self.shape = rng, values, values[a].shape
        self.room = _room(values)

    def __missing__(self, blank: str) -> Any:
        if blank in _WORDS:
            return self.rng.choice(_WORDS[blank].split())
        return self.setdefault(blank, getattr(self, f"_{blank}")())

    def _partner(self, fits: Any, captured: bool) -> str:
        names = [name for name in self.live if captured or name[0] != "c"]
        return self.rng.choice([name for name in names if fits(self.live[name].shape)])

    def _broadcasts(self, shape: tuple[int, ...]) -> bool:
        try:
            return math.prod(np.broadcast_shapes(self.shape, shape)) <= self.room
        except ValueError:
            return self.rng.random() < 0.05

    def _b(self) -> str:
        return self._partner(self._broadcasts, captured=False)

    def _c(self) -> str:
        return self["n"] if self.rng.random() < 0.3 else self._partner(self._broadcasts, True)

    def _m(self) -> str:
        def fits(shape: tuple[int, ...]) -> bool:
            inner = self.shape[-1]
            size = math.prod(self.shape[:-1]) * math.prod(shape) // max(inner, 1)
            return inner in shape[-2:] and size <= self.room

        name = self._partner(fits, captured=True)
        turn = self.live[name].shape[-2:][0] != self.shape[-1] and name[0] != "c"
        return f"{name}.mT" if turn else name

    def _axis(self) -> int:
        rank = len(self.shape)
        return self.rng.randrange(-rank, rank) if rank and self.rng.random() < 0.98 else rank

    def _order(self) -> tuple[int, ...]:
        return tuple(self.rng.sample(range(len(self.shape)), len(self.shape)))

    def _axes(self) -> Any:
        return self.rng.choice([None, -1, self._axis(), self._axis(), self._order()[:2]])

    def _reduce(self) -> str:
        return f"axis={self._axes()}" + self.rng.choice(["", ", keepdims=True"])

    def _shape(self) -> tuple[int, ...]:
        shape = self.shape
        return self.rng.choice(
            [(-1,), shape[::-1], (*shape[:1], -1), (-1, *shape[-1:]), (1, *shape)]
        )

    def _key(self) -> str:
        parts = [":", ":", "0", "-1", "1:", ":-1", "::2", "::-1", "1:3", "None"]
        key = self.rng.choices(parts, k=self.rng.randint(0, len(self.shape)))
        if self.rng.random() < 0.3:
            key.insert(self.rng.randint(0, len(key)), "...")
        return ", ".join(key) or self.rng.choice(["()", "None", "..."])

    def _fancy(self) -> str:
        keys = ["[0, -1, 0]", ":, [1, 0]", "[0, 1], [-1, 0]", "..., np.array([[0], [-1]])"]
        keys += ["1:, [0]", "[0], :, [-1]", f"np.arange(len({self['a']})) % 2 == 0"]
        keys += [name for name, x in self.live.items() if x.dtype.kind in "iu" and x.size < 30]
        return self.rng.choice(keys)


def _inputs(rng: random.Random, sizes: Sizes | None) -> tuple[Input, ...]:
    if sizes:
        p, q, r = sizes
    elif rng.random() < 0.3:  # enough for several threads
        p, q, r = rng.choice([(2, 130, 130), (3, 67, 200), (4, 256, 33), (8, 2100, 3)])
    else:
        p, q, r = rng.choices([0, 1, 2, 3, 4, 5, 9, 17], [1, 3, 5, 8, 5, 4, 3, 2], k=3)
    main = [(q, r), (q, r), (p, q, r)]
    others = [*main, (r,), (r,), (q, 1), (r, p), (r, r), (p, 1, r), (1,), ()]
    mixed = rng.random() < 0.4
    return tuple(
        Input(
            name,
            rng.choice(main if name == "x0" and rng.random() < 0.9 else others),
            rng.choice(DTYPES.split()) if mixed and rng.random() < 0.6 else "float32",
            rng.choice(["C", "C", "C", "C", "F", "strided", "reversed"]),
        )
        for name in ("x0", "x1", "x2", "c0", "c1")
    )


def _statement(
    rng: random.Random, values: dict[str, Any], rounded: set[str], only: Collection[str]
) -> Statement:
    weights = [weight * (not only or name in only) for name, weight in _TEMPLATES]
    family = rng.choices([*_TEMPLATES], weights)[0]
    template, rounding = rng.choice(_TEMPLATES[family].split(";")).strip().split("|")
    names = [n for n in values if n[0] != "c" and not ("{e}" in template and n in rounded)]
    a = names[-1] if rng.random() < 0.5 and names[-1][0] == "v" else rng.choice(names)
    text = template.format_map(_Blanks(rng, values, a))
    reads = tuple(re.findall(r"\b[xcv]\d+\b", text))
    if re.search(r"^{.}(\S*|\[.*\]) \S*= |out={a}|fill|sort\(\)|copyto", template):
        return Statement(text, a, rounding, reads)
    return Statement(f"v{len(values)} = {text}", f"v{len(values)}", rounding, reads)


def generate(seed: int, sizes: Sizes | None = None, only: Collection[str] = ()) -> Program:
    """A program, which now and then ends in a statement that raises.

    The inputs' shapes are made of `sizes`, and `only` chooses among the families of templates.
    """
    rng = random.Random(seed)
    inputs = _inputs(rng, sizes)
    values = Program(seed, inputs).values(0)
    scope = {"np": np, "special": special, "k": values.pop("k")}
    statements: list[Statement] = []
    rounded: set[str] = set()
    length, may_raise = rng.randint(2, 10), rng.random() < 0.08
    while len(statements) < length:
        try:
            statement = _statement(rng, values, rounded, only)
        except IndexError:  # no value suits the template
            continue
        after = dict(values)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(statement.text, scope, after)
        except (ValueError, TypeError, IndexError, OverflowError, AttributeError):
            if may_raise:
                statements.append(statement)
                break
            continue
        y = after[statement.target]
        if not isinstance(y, np.ndarray | np.generic) or y.size > _room(values):
            continue
        inherits = rounded.intersection(statement.reads)
        if inherits and y.dtype.kind != "f":  # a cast by assignment, which jumps
            break
        values = after
        statements.append(statement)
        if inherits or (statement.rounding != "=" and y.dtype.kind == "f"):
            rounded.add(statement.target)
            rounded.update(name for name, x in values.items() if np.may_share_memory(x, y))
    names = [name for name in values if name[0] != "c"]
    read = {name for statement in statements for name in statement.reads}
    unread = [name for name in names if name[0] == "v" and name not in read and rng.random() < 0.8]
    results = (*(unread or names[-1:]), *rng.sample(names, rng.randint(0, 2)))
    forms = rng.choice(_SIGNATURES), rng.choice(_RETURNS)
    return Program(seed, inputs, tuple(statements), results, *forms)
