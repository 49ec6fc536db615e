"""Operator tests in the manner of Paddle's, which declare a case, and of Caffe2's."""

import unittest
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, F16, Array, DType, is_float
from onednn_ops.base.settings import DEVICES, checked_device, device
from onednn_ops.core.op import OPERATORS
from onednn_ops.testing.caffe2 import Caffe2Checks
from onednn_ops.testing.closeness import assert_close, check_tolerances
from onednn_ops.testing.declared import Declared, says_bf16
from onednn_ops.testing.expected import forgiven
from onednn_ops.testing.gradients import FlatGradient, assert_gradient_checks, automatic_gradients
from onednn_ops.testing.judge import Judge
from onednn_ops.testing.subject import Run, Subject, is_float_array

# Paddle's checks take these to choose among its executors, or to tune what we do in another way.
IDLE_OPTIONS = frozenset(
    "check_dygraph check_eager check_pir check_pir_onednn check_new_ir check_prim check_prim_pir "  # noqa: SIM905
    "only_check_prim check_cinn check_auto_parallel check_symbol_infer equal_nan inplace_atol "
    "numeric_place".split()
)


class OpTest(unittest.TestCase, Caffe2Checks):
    """Set `op_type`, `inputs`, `attrs` and `outputs` on the class or in `setUp`.

    `inputs` and `outputs` map names to arrays, in the operator's order or by Paddle's slots. Each
    check is made on every one of `devices`; with `use_mkldnn` or `use_onednn`, oneDNN must run it.
    """

    op_type: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    outputs: dict[str, Any]
    dtype: Any = None  # uint16 says that such arrays hold the bits of bf16
    devices: Sequence[str] = DEVICES
    check_pir_onednn = False  # Paddle's tests hand it to their checks
    np_dtype_to_base_dtype = np_dtype_to_fluid_dtype = staticmethod(np.asarray)

    def is_bfloat16_op(self) -> bool:
        """Whether `dtype` or `mkldnn_data_type` says so."""
        return says_bf16(self)

    def _get_places(self) -> list[str]:
        return ["cpu"]

    def check_output(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Collection[str] | None = (),
        **options: object,
    ) -> None:
        """Compare each output that is not named in `no_check_set` with the declared one."""
        __tracebackhide__ = True
        _check_output(self, None, atol, rtol, no_check_set or (), options)

    def check_output_with_place(
        self,
        place: object,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Collection[str] | None = (),
        **options: object,
    ) -> None:
        """`check_output` on one device, if `place` names one."""
        __tracebackhide__ = True
        _check_output(self, place, atol, rtol, no_check_set or (), options)

    def check_grad(
        self,
        inputs_to_check: Collection[str] | None = None,
        output_names: Collection[str] | None = None,
        no_grad_set: Collection[str] | None = (),
        numeric_grad_delta: float | None = None,
        in_place: bool = False,
        max_relative_error: float | None = None,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        """Compare gradients with finite differences, or with `user_defined_grads`.

        Those are for the cotangents `user_defined_grad_outputs`, or else for each output's mean.
        """
        __tracebackhide__ = True
        names = inputs_to_check, output_names, no_grad_set
        given = max_relative_error, user_defined_grads, user_defined_grad_outputs
        _check_grad(self, None, *names, numeric_grad_delta, in_place, *given, **options)

    def check_grad_with_place(self, place: object, *args: Any, **options: Any) -> None:
        """`check_grad` on one device, if `place` names one."""
        __tracebackhide__ = True
        _check_grad(self, place, *args, **options)


def _devices(
    test: OpTest, case: Declared, place: object, options: Mapping[str, object]
) -> Sequence[str]:
    if unknown := [name for name in options if name not in IDLE_OPTIONS]:
        raise TypeError(f"{case.type}: the check has no option {unknown[0]!r}")
    named = isinstance(place, str) and place != "cpu" and checked_device(place, case.type)
    return ["onednn"] if case.on_onednn else [named] if named else test.devices


@contextmanager
def _on(case: Declared, name: str) -> Iterator[Run]:
    """Gives the operator's run on a device, and names that device in any failure."""
    __tracebackhide__ = True
    try:
        with device(name):
            run = Subject(case).run(case.values)
            elsewhere = [call for call in run.calls if call.backend != "onednn"]
            has_work = run.results[0].size and all(x.size for x in case.values)
            if case.on_onednn and has_work and (elsewhere or not run.calls):
                why = [f"{call.op} ran on {call.backend}: {call.reason}" for call in elsewhere]
                raise AssertionError(f"oneDNN is asked for, but {(why or ['nothing ran'])[0]}")
            yield run
    except AssertionError as error:
        text = str(error)
        joint = ", " if text.startswith("output ") else ": "
        raise AssertionError(f"{case.type} on {name}{joint}{text}") from None


def _check_output(
    test: OpTest,
    place: object,
    atol: float | None,
    rtol: float | None,
    no_check_set: Collection[str],
    options: Mapping[str, object],
) -> None:
    __tracebackhide__ = True
    case = Declared(test)
    check_tolerances(case.type, rtol=rtol, atol=atol)
    names, values = [*case.outputs], case.values
    skipped = case.positions(no_check_set, dict.fromkeys([*names, "XShape"]))
    checked = [i for i in range(len(names)) if i not in skipped]
    if not checked:
        raise AssertionError(f"{case.type}: no_check_set leaves nothing to check")
    data = [*values, *(case.outputs[names[i]] for i in checked)]
    if any(x.size > 1 for x in values) and not any(map(np.any, data)):
        raise AssertionError(f"{case.type}: inputs and outputs are all zeros, which proves nothing")
    for name in _devices(test, case, place, options):
        with _on(case, name) as run, device("numpy"):
            expected = case.matched(case.outputs.values(), run.results)
            # Moving data changes no bit, however those bits were made.
            moves = all(OPERATORS[call.op].moves for call in run.calls)
            if case.is_rounded and not (moves and _all_bf16(*values, expected[0])):
                expected = forgiven(case, values, run.results, expected)
            for i in checked:
                alone = Subject(lambda *xs, i=i: case(*xs)[i])
                one = run._replace(results=run.results[i : i + 1])
                given = rtol, atol
                if given != (None, None) and (case.is_paddles or options):
                    given = _completed(rtol, atol, run.results[i].dtype)
                judge = Judge(alone, *given, second_opinion=False)
                if problem := judge.problem(one, [expected[i]], values):
                    raise AssertionError(f"output {names[i]}: {problem}")


def _completed(rtol: float | None, atol: float | None, dtype: DType) -> tuple[float, float]:
    """A test for Paddle that gives one tolerance counts on Paddle's default for the other."""
    usual = {BF16: 1e-2, F16: 1e-3}.get(dtype, 1e-5) * is_float(dtype)
    return usual if rtol is None else rtol, 1e-5 if atol is None else atol


def _all_bf16(*arrays: Array) -> bool:
    return all(x.dtype == BF16 for x in arrays if is_float(x.dtype))


def _check_grad(
    test: OpTest,
    place: object,
    inputs_to_check: Collection[str] | None = None,
    output_names: Collection[str] | None = None,
    no_grad_set: Collection[str] | None = (),
    numeric_grad_delta: float | None = None,
    in_place: bool = False,
    max_relative_error: float | None = None,
    user_defined_grads: Sequence[Any] | None = None,
    user_defined_grad_outputs: Sequence[Any] | None = None,
    atol: float | None = None,
    **options: object,
) -> None:
    __tracebackhide__ = True
    case = Declared(test)
    floats = [name for name, x in case.inputs.items() if is_float_array(x)]
    excluded = case.positions(no_grad_set or (), case.inputs)
    wrt = [i for i in case.positions(inputs_to_check or floats, case.inputs) if i not in excluded]
    kept = case.positions(output_names or [*case.outputs], case.outputs)
    xs = [case.values[i] for i in wrt]
    if not xs:
        raise ValueError(f"{case.type}: no input is left to differentiate among {[*case.inputs]}")

    def f(*arrays: Array) -> tuple[Array, ...]:
        results = case(*arrays)
        return tuple(results[i] for i in kept)

    for name in _devices(test, case, place, options):
        with _on(case, name) as run:
            wanted, ys = user_defined_grads, [run.results[i] for i in kept]
            if wanted is None and not (_has_items(ys) and _has_items(xs)):
                wanted = [*map(np.zeros_like, xs)]
            if wanted is None:
                # The softmax of one item is constant, and Paddle tests that too.
                with suppress(FlatGradient) if all(x.size == 1 for x in xs) else nullcontext():
                    assert_gradient_checks(f, case.values, wrt=wrt, rtol=max_relative_error)
                continue
            ys = [y for y in ys if is_float(y.dtype)]
            seeds = [np.full(y.shape, 1 / max(y.size, 1), y.dtype) for y in ys]
            if user_defined_grad_outputs is not None:
                seeds = case.matched(user_defined_grad_outputs, ys) or seeds
            pullback = _pullback(f, len(case.values), wrt)
            gradients = pullback(*case.values, *seeds)
            expected = case.matched(wanted, gradients)
            if case.is_rounded and len(expected) == len(gradients):
                with device("numpy"):
                    expected = forgiven(pullback, [*case.values, *seeds], gradients, expected)
            assert_close(tuple(gradients), tuple(expected), rtol=max_relative_error, atol=atol)


def _has_items(arrays: Sequence[Array]) -> bool:
    return any(x.size for x in arrays)


def _pullback(
    f: Callable[..., tuple[Array, ...]], count: int, wrt: Sequence[int]
) -> Callable[..., list[Array]]:
    """From f's `count` inputs and then the cotangents, to the gradients."""

    def gradients(*arrays: Array) -> list[Array]:
        (subject := Subject(f)).run(arrays[:count])
        return automatic_gradients(subject, arrays[:count], wrt, arrays[count:])

    return gradients
