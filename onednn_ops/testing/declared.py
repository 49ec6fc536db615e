"""Reads what an OpTest declares: a function, its inputs, and the outputs that it should give."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onednn_ops import workspace
from onednn_ops.base.dtypes import BF16, SCALARS, Array
from onednn_ops.testing.expected import conformed
from onednn_ops.testing.subject import as_inputs, as_results, on_device
from onednn_ops.workspace import paddle
from onednn_ops.workspace.translations import functions

U16 = np.dtype(np.uint16)


def _is_list(slot: object) -> bool:
    """A slot holds an array, or a list of (name, array) pairs."""
    return isinstance(slot, list) and bool(slot) and isinstance(slot[0], tuple)


def _blobs(slots: Mapping[str, Any]) -> dict[str, Any]:
    pairs = (value if _is_list(value) else [(slot, value)] for slot, value in slots.items())
    return {name: value for each in pairs for name, value in each}


def _settings(test: object, *names: str) -> list[object]:
    """Paddle reads these both from `attrs` and from the test itself."""
    attrs = getattr(test, "attrs", None) or {}
    return [x for name in names for x in (attrs.get(name), getattr(test, name, None))]


def says_bf16(test: object) -> bool:
    dtypes = [getattr(test, name, None) for name in ("dtype", "output_dtype")]
    dtypes += _settings(test, "mkldnn_data_type", "onednn_data_type")
    return any(getattr(d, "__name__", str(d)) in ("uint16", "bfloat16") for d in dtypes)


def _has_layout(op_type: str) -> bool:
    function = functions().get(op_type)
    return bool(function and {"layout", "order"} & inspect.signature(function).parameters.keys())


class Declared:
    def __init__(self, test: Any) -> None:
        for field in "op_type", "outputs", "devices":
            if not getattr(test, field, None):
                raise ValueError(f"{type(test).__name__}: {field} is not set")
        self.type: str = test.op_type
        self._slots: dict[str, Any] = getattr(test, "inputs", {})
        self._attrs: dict[str, Any] = getattr(test, "attrs", None) or {}

        self.on_onednn = any(_settings(test, "use_mkldnn", "use_onednn"))
        only_paddles = self.type in paddle.TYPES and self.type not in functions()
        self._by_slot = only_paddles or (
            self.type in paddle.TYPES and paddle.fits(self.type, self._slots, self._attrs)
        )
        # Whether it was plainly written for Paddle, whose uint16 is never an integer.
        self.is_paddles = self.on_onednn or only_paddles or says_bf16(test)
        if self.is_paddles:
            self._attrs = {**paddle.DEFAULTS.get(self.type, {}), **self._attrs}

        inputs = {name: as_results(x)[0] for name, x in _blobs(self._slots).items()}
        as_inputs(self.type, [*inputs.values()])
        self.inputs = {name: self._read(x) for name, x in inputs.items()}
        self.values = [*self.inputs.values()]
        outputs = _blobs(test.outputs)
        names = sorted(outputs, key=lambda name: name == "XShape")  # it is always the last
        self.outputs = {name: outputs[name] for name in names}
        # Whether the test cut its own data down to bf16, most likely after working out the answer.
        self.is_rounded = self.is_paddles and any(
            getattr(x, "dtype", None) == U16 for x in (*inputs.values(), *outputs.values())
        )

    def _read(self, value: object) -> Array:
        array = as_results(value)[0]
        return array.view(BF16) if self.is_paddles and array.dtype == U16 else array

    def matched(self, given: Iterable[Any], actual: Sequence[Array]) -> list[Array]:
        """The test's own arrays and numbers, as they are compared with the `actual` ones."""
        values = [x if type(x) in SCALARS else self._read(x) for x in given]
        return conformed(values, actual, loosely=self.is_paddles)

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        """The results, in the order of `outputs`."""
        if not self._by_slot:
            # To an operator that has a `layout`, a data_format would be no mere hint.
            attrs = paddle.effective(self._attrs, ["data_format"] * _has_layout(self.type))
            operator = workspace.Operator(self.type, [*self.inputs], [*self.outputs], **attrs)
            with on_device(operator.device):
                return workspace.as_function(operator)(*arrays)
        blobs = dict(zip(self.inputs, arrays, strict=True))
        slots = {
            slot: [blobs[name] for name, _ in value] if _is_list(value) else blobs[slot]
            for slot, value in self._slots.items()
        }
        made = paddle.evaluate(self.type, slots, self._attrs)
        if made.keys() >= self.outputs.keys():
            return tuple(made[name] for name in self.outputs)
        if len(made) < len(self.outputs):
            raise ValueError(f"{self.type}: gives {[*made]}, but {[*self.outputs]} are declared")
        return tuple(made.values())[: len(self.outputs)]

    def positions(self, names: Collection[str], among: Collection[str]) -> list[int]:
        names = [names] if isinstance(names, str) else names
        if unknown := [name for name in names if name not in among]:
            raise ValueError(f"{self.type}: {unknown[0]!r} is not one of {[*among]}")
        return [[*among].index(name) for name in names]
