"""The example's nested arguments as one flat list of values, and such a list as source code."""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, Array
from onednn_ops.testing import forms, trees
from onednn_ops.testing.subject import as_inputs, is_array

LONGEST_LITERAL = 1024


class Arguments:
    def __init__(self, name: str, inputs: Sequence[Any], kwargs: Any) -> None:
        as_inputs(name, inputs)
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise TypeError(f"{name}: kwargs must map names to values, got {kwargs!r:.80}")
        self.name = name
        # By position, and then by keyword.
        self.given: dict[int | str, Any] = {**dict(enumerate(inputs)), **kwargs}
        found: dict[tuple[int | str, trees.Path], Any] = {}
        self._mapped(lambda owner, path, leaf: found.setdefault((owner, path), leaf))
        self.places = [*found]
        self.values = as_inputs(name, [*found.values()])
        self.names = [f"input {owner}{trees.spelled(path)}" for owner, path in self.places]

    def _mapped(self, change: Callable[..., Any]) -> dict[int | str, Any]:
        return {
            owner: trees.mapped(partial(change, owner), tree) for owner, tree in self.given.items()
        }

    def nested(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(values)
        given = self._mapped(lambda *_: next(remaining))
        keywords = {owner: x for owner, x in given.items() if isinstance(owner, str)}
        return [x for owner, x in given.items() if owner not in keywords], keywords

    def spread(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f` as a function of the flat values."""
        # A call may add to an object such as a cache of keys and values.
        stateful = [not trees.is_tensor(x) and trees.holds_tensors(x) for x in self.values]

        def call(*values: Any) -> Any:
            own = [copy.deepcopy(x) if s else x for x, s in zip(values, stateful, strict=True)]
            inputs, keywords = self.nested(own)
            return f(*inputs, **keywords)

        return call

    def arrays_in(self, owner: int | str, option: str) -> list[int]:
        """Where among the values the arrays of one argument are. `option` is what names it."""
        if not isinstance(owner, int | np.integer | str) or owner not in self.given:
            raise ValueError(
                f"{self.name}: {option} names {owner!r}; the inputs are {[*self.given]}"
            )
        return [
            i
            for i, place in enumerate(self.places)
            if place[0] == owner and is_array(self.values[i])
        ]

    def source(self, values: Sequence[Any]) -> str:
        """Code that builds `inputs` and `kwargs` again, strides included."""
        lines = ["import numpy as np", "from numpy import inf, nan"]
        if any(is_array(x) and x.dtype == BF16 for x in values):
            lines.insert(0, "import ml_dtypes")
        arrays = {i: x for i, x in enumerate(values) if is_array(x)}
        for i, x in arrays.items():
            lines += _statements(f"x{i}", x)
        inputs, keywords = self.nested(
            [_Code(f"x{i}") if i in arrays else x for i, x in enumerate(values)]
        )
        lines.append(f"inputs = {inputs!r}")
        return "\n".join([*lines, f"kwargs = {keywords!r}"] if keywords else lines)


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _literal(x: Array) -> str:
    dtype = "ml_dtypes.bfloat16" if x.dtype == BF16 else repr(str(x.dtype))
    plain = x.astype(F32) if x.dtype == BF16 else x
    if x.size > LONGEST_LITERAL:
        with tempfile.NamedTemporaryFile(prefix="failing-", suffix=".npy", delete=False) as file:
            np.save(file, plain)
        return f"np.load({file.name!r}).astype({dtype}, order='C')"
    if not x.size:
        return f"np.empty({x.shape}, {dtype})"
    formatter: Any = {"float_kind": str, "complex_kind": str}
    text = np.array2string(plain, 100, separator=", ", threshold=x.size, formatter=formatter)
    return f"np.array({text}, {dtype})"


def _statements(name: str, x: Array) -> list[str]:
    lines = [f"{name} = {_literal(x)}"]
    if x.size and x.strides != x.copy().strides:
        span, offset = forms.extent(x)
        memory = f"bytearray({span}), offset={offset}, strides={x.strides}"
        lines.append(f"values, {name} = {name}, np.ndarray({x.shape}, {name}.dtype, {memory})")
        lines.append(f"{name}[...] = values")
    return lines if x.flags.writeable else [*lines, f"{name}.flags.writeable = False"]
