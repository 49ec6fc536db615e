"""One set of inputs, checked across devices or against a reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onednn_ops.base import settings
from onednn_ops.testing.closeness import check_tolerances
from onednn_ops.testing.expected import conformed
from onednn_ops.testing.judge import Judge
from onednn_ops.testing.subject import Checked, Run, Subject, as_inputs
from onednn_ops.testing.trees import DifferentKeys


def _backends(run: Run) -> set[str]:
    return {call.backend for call in run.calls} - {"numpy"}


def assert_device_checks(
    f: Checked,
    inputs: Sequence[Any],
    *,
    devices: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Fail unless `f` gives the numpy device's results on each other device.

    By default "onednn" and "native" are tried, and one of them must do some of the work. Every
    device named in `devices` must.
    """
    __tracebackhide__ = True
    name = "assert_device_checks"
    check_tolerances(name, rtol=rtol, atol=atol)
    values, subject = as_inputs(name, inputs), Subject(f, own_device=False)
    named = [devices] if isinstance(devices, str) else devices
    chosen = ["onednn", "native"] if named is None else list(named)
    others = [d for d in chosen if settings.checked_device(d, name) != "numpy"]
    if not others or len(set(others)) < len(others):
        raise AssertionError(f"{name}: devices {chosen} put both sides on the same backend")

    idle = []
    with settings.using(replace(settings.current(), device="numpy", strict=False)):
        baseline = subject.run(values)
        for device in others:
            with settings.device(device):
                run = subject.run(values)
            if not _backends(run) - _backends(baseline):
                ran = ", ".join(sorted(_backends(run))) or "numpy"
                reasons = sorted({call.reason for call in run.calls if call.reason})
                why = "; ".join(reasons) if run.calls else "no operator of onednn_ops computed"
                idle.append(f"{device} ran on {ran} ({why or 'f chooses its own device'})")
                continue
            judge = Judge(subject, rtol, atol, second_opinion=False)
            if problem := judge.problem(run, baseline.results, values):
                kernels = ", ".join(dict.fromkeys(f"{c.op} by {c.kernel}" for c in run.calls))
                raise AssertionError(f"{name}: {device} against numpy: {problem}\nRan {kernels}")
    if len(idle) == len(others) or (idle and devices is not None):
        raise AssertionError(f"{name}: both sides ran on the same backend: {'; '.join(idle)}")


def assert_reference_checks(
    f: Checked,
    inputs: Sequence[Any],
    reference: Checked,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Fail unless `f(*inputs)` is close to `reference(*inputs)` and leaves its inputs alone."""
    __tracebackhide__ = True
    name = "assert_reference_checks"
    check_tolerances(name, rtol=rtol, atol=atol)
    values, judge = as_inputs(name, inputs), Judge(Subject(reference), rtol, atol)
    expected = judge.reference.run(values)
    if not expected.results:
        raise AssertionError(f"{name}: the reference returns nothing to compare")
    try:
        run = Subject(f).run(values).beside(expected)
    except DifferentKeys as error:
        raise AssertionError(f"{name}: {error}") from None
    given = [x.item() if i in expected.numbers else x for i, x in enumerate(expected.results)]
    if problem := judge.problem(run, conformed(given, run.results), values):
        raise AssertionError(f"{name}: {problem}")
