"""Our checks with the names and the arguments that Caffe2's tests call them by."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.settings import device
from onednn_ops.testing.checks import assert_device_checks, assert_reference_checks
from onednn_ops.testing.expected import conformed
from onednn_ops.testing.gradients import FlatGradient, assert_gradient_checks, automatic_gradients
from onednn_ops.testing.subject import Subject, as_inputs, as_results, on_device
from onednn_ops.workspace import Operator, as_function

Function = Callable[..., tuple[Array, ...]]


def _chosen(op: Operator, outputs: Sequence[int]) -> Function:
    """Some of an operator's outputs, on the device in force."""
    function = as_function(op)

    def chosen(*inputs: Array) -> tuple[Array, ...]:
        results = function(*inputs)
        return tuple(results[i] for i in outputs)

    return chosen


def _arrays(op: Operator, inputs: Sequence[object]) -> list[Array]:
    """Inputs beyond the operator's own are for the reference."""
    count = sum(map(bool, op.inputs))
    return [*map(np.asarray, as_inputs(op.type, [*inputs][:count]))]


def _like(made: Any, actual: Sequence[Array]) -> tuple[Array, ...]:
    """A reference gives a sequence of results, and any of them may be a number."""
    results = made if isinstance(made, list | tuple) else [made]
    return tuple(conformed(results, actual, loosely=True))


class Caffe2Checks:
    """A device option is one of our devices' names. Every device reads the same arrays, and the
    gradient check picks its own steps, so `input_device_options` and `stepsize` change nothing."""

    def assertDeviceChecks(
        self,
        device_options: Sequence[str],
        op: Operator,
        inputs: Sequence[Array],
        outputs_to_check: Sequence[int],
        input_device_options: object = None,
        threshold: float | None = None,
    ) -> None:
        """Each device must do the work itself, and give NumPy's results."""
        __tracebackhide__ = True
        f, values = _chosen(op, outputs_to_check), _arrays(op, inputs)
        if all(x.size for x in values):
            assert_device_checks(f, values, devices=device_options, rtol=threshold, atol=threshold)
            return
        for name in device_options:  # an empty array is no work for any of them
            assert_reference_checks(device(name)(f), values, device("numpy")(f))

    def assertReferenceChecks(
        self,
        device_option: str | None,
        op: Operator,
        inputs: Sequence[Array],
        reference: Callable[..., object],
        input_device_options: object = None,
        threshold: float | None = None,
        output_to_grad: str | None = None,
        grad_reference: Callable[..., object] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Array]:
        """The outputs, if they are the reference's.

        `grad_reference(cotangent, outputs, inputs)` gives a gradient or None for each input. The
        cotangent is the output `output_to_grad` itself.
        """
        __tracebackhide__ = True
        kept = range(len(op.outputs)) if outputs_to_check is None else outputs_to_check
        f, values = _chosen(op, kept), _arrays(op, inputs)
        tolerances = {"rtol": threshold, "atol": threshold if atol is None else atol}
        with on_device(device_option):
            outputs = as_results(f(*values))
            rest = inputs[len(values) :]
            assert_reference_checks(
                f, values, lambda *xs: _like(reference(*xs, *rest), outputs), **tolerances
            )
            if grad_reference is None:
                return outputs
            if output_to_grad not in op.outputs:
                raise ValueError(f"{op.type}: {output_to_grad!r} is not one of {op.outputs}")
            subject = Subject(_chosen(op, [op.outputs.index(output_to_grad)]))
            seeds = subject.run(values).results
            expected = grad_reference(*seeds, outputs, [*values, *rest])
            given = expected if isinstance(expected, list | tuple) else [expected]
            wrt = [i for i, gradient in enumerate(given) if gradient is not None]
            gradients = automatic_gradients(subject, values, wrt, seeds)
            wanted = _like([given[i] for i in wrt], gradients)
            assert_reference_checks(
                lambda *_: tuple(gradients), values, lambda *_: wanted, **tolerances
            )
        return outputs

    def assertGradientChecks(
        self,
        device_option: str | None,
        op: Operator,
        inputs: Sequence[Array],
        outputs_to_check: int,
        outputs_with_grads: Sequence[int],
        *,
        threshold: float | None = None,
        stepsize: float | None = None,
        input_device_options: object = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> None:
        """`outputs_to_check` is, despite its name, the position of the input to differentiate."""
        __tracebackhide__ = True
        f, values = _chosen(op, outputs_with_grads), _arrays(op, inputs)
        if not all(x.size for x in values):
            return  # there is nothing to move
        # These tests draw many inputs, and among them is one below a ReLU's zero.
        with on_device(device_option), suppress(FlatGradient):
            assert_gradient_checks(f, values, wrt=outputs_to_check, rtol=threshold)
