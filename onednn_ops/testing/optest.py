"""Declarative operator tests, in the manner of Paddle's."""

import unittest
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from onednn_ops import workspace
from onednn_ops.base.dtypes import is_float
from onednn_ops.base.settings import DEVICES, device
from onednn_ops.testing.closeness import assert_close, check_tolerances
from onednn_ops.testing.gradients import assert_gradient_checks, automatic_gradients
from onednn_ops.testing.judge import Judge
from onednn_ops.testing.subject import Subject, as_inputs, as_results, is_float_array


def _blobs(declared: dict[str, Any]) -> dict[str, Any]:
    """A slot holds an array, or a list of (name, array) pairs."""
    blobs: dict[str, Any] = {}
    for slot, value in declared.items():
        pairs = isinstance(value, list) and value and isinstance(value[0], tuple)
        blobs.update(value if pairs else {slot: value})
    return {name: as_results(value)[0] for name, value in blobs.items()}


class OpTest(unittest.TestCase):
    """Set `op_type`, `inputs`, `attrs` and `outputs` on the class or in `setUp`.

    `inputs` and `outputs` map names to arrays, in the operator's order. Each check is made on
    every one of `devices`.
    """

    op_type: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    outputs: dict[str, Any]
    devices: Sequence[str] = DEVICES

    def _declared(self) -> tuple[Subject, dict[str, Any], dict[str, Any]]:
        for field in "op_type", "outputs", "devices":
            if not getattr(self, field, None):
                raise ValueError(f"{type(self).__name__}: {field} is not set")
        inputs, outputs = _blobs(getattr(self, "inputs", {})), _blobs(self.outputs)
        as_inputs(self.op_type, [*inputs.values()])
        attrs = getattr(self, "attrs", None) or {}
        operator = workspace.Operator(self.op_type, [*inputs], [*outputs], **attrs)
        return Subject(operator), inputs, outputs

    def _positions(self, names: Collection[str], blobs: dict[str, Any]) -> list[int]:
        names = [names] if isinstance(names, str) else names
        if unknown := [name for name in names if name not in blobs]:
            raise ValueError(f"{self.op_type}: {unknown[0]!r} is not one of {[*blobs]}")
        return [[*blobs].index(name) for name in names]

    def check_output(
        self,
        *,
        no_check_set: Collection[str] = (),
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Compare each output that is not named in `no_check_set` with the declared one."""
        __tracebackhide__ = True
        subject, inputs, outputs = self._declared()
        check_tolerances(self.op_type, rtol=rtol, atol=atol)
        skipped, values = self._positions(no_check_set, outputs), [*inputs.values()]
        if len(set(skipped)) == len(outputs):
            raise AssertionError(f"{self.op_type}: no_check_set leaves nothing to check")
        for name in self.devices:
            with device(name):
                run = subject.run(values)
            for i, (output, expected) in enumerate(outputs.items()):
                if i in skipped:
                    continue
                alone = Subject(lambda *xs, i=i: subject.f(*xs)[i])
                judge = Judge(alone, rtol, atol, second_opinion=False)
                with device("numpy"):
                    one = run._replace(results=run.results[i : i + 1])
                    problem = judge.problem(one, [expected], values)
                if problem:
                    raise AssertionError(f"{self.op_type} on {name}, output {output}: {problem}")

    def check_grad(
        self,
        inputs_to_check: Collection[str] | None = None,
        output_names: Collection[str] | None = None,
        *,
        no_grad_set: Collection[str] = (),
        max_relative_error: float | None = None,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Sequence[Any] | None = None,
    ) -> None:
        """Compare gradients with finite differences, or with `user_defined_grads`.

        Those are for the cotangents `user_defined_grad_outputs`, or else for each output's mean.
        """
        __tracebackhide__ = True
        subject, inputs, outputs = self._declared()
        floats = [name for name, x in inputs.items() if is_float_array(x)]
        excluded, values = self._positions(no_grad_set, inputs), [*inputs.values()]
        wrt = [i for i in self._positions(inputs_to_check or floats, inputs) if i not in excluded]
        kept = self._positions(output_names or [*outputs], outputs)

        def f(*xs: Any) -> tuple[Any, ...]:
            results = subject.f(*xs)
            return tuple(results[i] for i in kept)

        for name in self.devices:
            try:
                with device(name):
                    if user_defined_grads is None:
                        assert_gradient_checks(f, values, wrt=wrt, rtol=max_relative_error)
                        continue
                    chosen = Subject(f)
                    ys = [y for y in chosen.run(values).results if is_float(y.dtype)]
                    means = [np.full(y.shape, 1 / max(y.size, 1), y.dtype) for y in ys]
                    seeds = user_defined_grad_outputs or means
                    gradients = automatic_gradients(chosen, values, wrt, seeds)
                    assert_close(gradients, tuple(user_defined_grads), rtol=max_relative_error)
            except AssertionError as error:
                raise AssertionError(f"{self.op_type} on {name}: {error}") from None
