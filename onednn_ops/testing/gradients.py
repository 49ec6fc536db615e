"""Checks a gradient against central differences, along random directions and cotangents."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from onednn_ops.autodiff import vjp
from onednn_ops.base.dtypes import F32, F64, Array, DType, is_float
from onednn_ops.testing import forms
from onednn_ops.testing.closeness import check_tolerances, epsilon, exact, magnitudes, typical_size
from onednn_ops.testing.subject import (
    Checked,
    Subject,
    as_inputs,
    as_results,
    is_array,
    is_float_array,
    leaves,
    on_device,
    to_framework,
    with_floats_as,
)

NAME = "assert_gradient_checks"
DIRECTIONS = 6
# By the item size that differences are taken in: relative steps to try, and their accuracy.
STEPS = {8: (1e-6, 1e-4, 1e-2), 4: (1e-3, 1e-2, 1e-4), 2: (1 / 16, 1 / 8, 1 / 32)}
DIFFERENCE_RTOL = {8: 1e-5, 4: 5e-3, 2: 0.1}
# By the item size that the gradient is computed in.
GRADIENT_RTOL = {8: 1e-5, 4: 5e-4, 2: 0.03}


class FlatGradient(AssertionError):
    """It is zero everywhere, which may be right for one case among many."""


def automatic_gradients(
    subject: Subject, inputs: Sequence[Any], wrt: Sequence[int], cotangents: Sequence[Array]
) -> list[Array]:
    """By the autodiff of f's own framework. There is a cotangent for each float result."""
    framework = subject.framework
    args = [to_framework(framework, forms.clone(x) if is_array(x) else x) for x in inputs]
    chosen, seeds = [args[i] for i in wrt], to_framework(framework, tuple(cotangents))

    def of_chosen(*values: Any) -> tuple[Any, ...]:
        replaced = dict(zip(wrt, values, strict=True))
        results = leaves(subject.f(*(replaced.get(i, arg) for i, arg in enumerate(args))))
        return tuple(y for y in results if "float" in str(getattr(y, "dtype", type(y))))

    with on_device(subject.device):
        if framework == "torch":
            functional = sys.modules["torch"].autograd.functional
            return as_results(functional.vjp(of_chosen, tuple(chosen), seeds)[1])
        differentiate = sys.modules["jax"].vjp if framework == "jax" else vjp
        try:
            pullback = differentiate(of_chosen, *chosen)[1]
        except TypeError as error:
            if "jax" in sys.modules:  # some JAX functions return a NumPy array as it is
                with suppress(TypeError, ValueError):
                    return as_results(sys.modules["jax"].vjp(of_chosen, *chosen)[1](seeds))
            raise TypeError(f"{NAME}: {error}; pass f's own gradient as grad=") from error
        return as_results(pullback(seeds))


class Verdict(NamedTuple):
    status: Literal["agrees", "differs", "flat", "unclear"]  # the last, if differences show little
    error: float = np.inf
    kinked: bool = False
    detail: str = ""


class Check:
    def __init__(
        self,
        f: Checked,
        inputs: list[Any],
        grad: Checked | None,
        wrt: list[int],
        rtol: float | None,
        seed: int,
    ) -> None:
        self.subject, self.grad = Subject(f), None if grad is None else Subject(grad)
        self.wrt, self.rtol, self.rng = wrt, rtol, np.random.default_rng(seed)
        self.outputs = self._floats(inputs)
        if not any(y.size for y in self.outputs):
            raise AssertionError(f"{NAME}: f returns no floats to differentiate")
        self.wide, self.result_dtype = self._widest(inputs)

    def _floats(self, inputs: Sequence[Any]) -> list[Array]:
        return [y for y in self.subject.run(inputs).results if is_float(y.dtype)]

    def _widest(self, inputs: list[Any]) -> tuple[DType | None, DType]:
        """The widest dtype in which f is still the same function, and that of its results then."""
        given = _joined(self.outputs)
        for dtype in F64, F32:
            try:
                outputs = self._floats(with_floats_as(dtype, inputs))
            except Exception:
                continue
            if [y.shape for y in outputs] == [y.shape for y in self.outputs]:
                near = np.isclose(_joined(outputs), given, 0.1, 0.1 * typical_size(given), True)
                narrowest = _narrowest(outputs)
                if near.mean() > 0.9 and narrowest.itemsize >= dtype.itemsize:
                    return dtype, narrowest
        return None, _narrowest(self.outputs)

    def _value(self, point: list[Any], i: int, x: Array) -> Array:
        inputs = with_floats_as(self.wide, point) if self.wide else list(point)
        inputs[i] = np.asarray(x).astype(inputs[i].dtype)
        return _joined(self._floats(inputs))

    def _gradient(self, point: list[Any], i: int, cotangent: Array) -> Array:
        parts = np.split(cotangent, np.cumsum([y.size for y in self.outputs])[:-1])
        seeds = [
            p.reshape(y.shape).astype(y.dtype) for p, y in zip(parts, self.outputs, strict=True)
        ]
        if self.grad is None:
            g = automatic_gradients(self.subject, point, [i], seeds)[0]
        else:
            run = self.grad.run([seeds[0] if len(seeds) == 1 else tuple(seeds), *point])
            if len(run.results) not in (len(point), len(self.wrt)):
                counts = f"{len(run.results)} gradients for {len(self.wrt)} inputs"
                raise AssertionError(f"{NAME}: grad returned {counts}")
            g = run.results[i if len(run.results) == len(point) else self.wrt.index(i)]
        if g.shape != point[i].shape or not is_float(g.dtype):
            got = f"{g.dtype} of shape {g.shape}, the input {point[i].dtype} of {point[i].shape}"
            raise AssertionError(f"{NAME}: the gradient of input {i} is {got}")
        return exact(g)

    def _offset(self, x: Array, step: float, dtype: DType) -> Array:
        """A random move, in proportion to each value, that `dtype` can make in both directions."""
        size = magnitudes(x)
        reach = step * (size + 0.25 * (typical_size(x) or 1)) * self.rng.uniform(0.5, 1.5, x.shape)
        reach = exact(np.asarray(size + reach).astype(dtype)) - size
        return reach * self.rng.choice([-1, 1], x.shape)

    def _verdict(self, point: list[Any], i: int, step: float, rtol: float) -> Verdict:
        x, eps = exact(point[i]), epsilon(self.result_dtype)
        y = self._value(point, i, x)
        rows, smooth_share = [], 0.0
        for _ in range(DIRECTIONS):
            d = self._offset(point[i], step, self.wide or point[i].dtype)
            far_left, left, right, far_right = (
                self._value(point, i, x + n * d) for n in (-2, -1, 1, 2)
            )
            change = (right - left) / 2
            # Third and fourth differences vanish where f is smooth. Other results get no cotangent.
            rough = np.abs(far_right - far_left - 4 * change)
            rough += np.abs(far_right + far_left - 4 * (right + left) + 6 * y)
            usual = np.abs(change) + typical_size(change)
            smooth = np.isfinite(rough) & (rough <= rtol * usual + 4 * eps * np.abs(y))
            smooth_share += smooth.sum() / max(np.isfinite(y).sum(), 1) / DIRECTIONS
            # Sixteenths are exact in every dtype.
            weights = self.rng.integers(8, 25, y.size) / 16 * self.rng.choice([-1, 1], y.size)
            measured = np.where(smooth, weights * change, 0)
            claimed = self._gradient(point, i, weights * smooth) * d
            if not (np.isfinite(x).all() and np.isfinite(y).all()):
                claimed = np.nan_to_num(claimed, posinf=0, neginf=0)  # outside f's domain
            sizes = map(np.linalg.norm, (measured, claimed, np.where(smooth, y, 0)))
            rows.append((measured.sum(), claimed.sum(), *sizes))

        measured, claimed, *columns = np.array(rows).T
        measured_size, claimed_size, y_size = map(np.linalg.norm, columns)
        kinked, scale = smooth_share < 0.999999, max(measured_size, claimed_size)
        if smooth_share < 0.5:
            return Verdict("unclear", kinked=True)
        if not np.isfinite(claimed).all():
            return Verdict("differs", np.inf, kinked, "it holds NaN or infinity")
        flat = measured_size <= 8 * eps * y_size and eps <= epsilon(F32)
        if flat and claimed_size <= 8 * epsilon(point[i].dtype) * step * y_size:
            return Verdict("flat", kinked=kinked)
        error = float(np.linalg.norm(measured - claimed) / scale)
        if error <= rtol:
            return Verdict("agrees", error)
        if eps * y_size / 4 > rtol * scale:
            return Verdict("unclear", kinked=kinked)
        worst = np.argmax(np.abs(measured - claimed))
        detail = (
            f"along a random direction it gives {claimed[worst] / step:.6g} and differences give "
            f"{measured[worst] / step:.6g}; relative error {error:.3g}, rtol={rtol:.3g}"
        )
        return Verdict("differs", error, kinked, detail)

    def verdict(self, inputs: list[Any], i: int) -> Verdict:
        """The best over several steps: a wrong gradient agrees with none of them."""
        dtype = inputs[i].dtype
        stepped = min((self.wide or dtype).itemsize, self.result_dtype.itemsize, 8)
        computed = min(dtype.itemsize, _narrowest(self.outputs).itemsize, 8)
        usual = max(DIFFERENCE_RTOL[stepped], GRADIENT_RTOL[computed])
        point, verdicts = list(inputs), []
        for _ in range(3):
            for step in STEPS[stepped]:
                verdicts.append(self._verdict(point, i, step, self.rtol or usual))
                if verdicts[-1].status == "agrees":
                    return verdicts[-1]
            if not any(verdict.kinked for verdict in verdicts):
                break
            # The example sits on a kink, such as a ReLU's zero or a tie, so move off it.
            moved = exact(inputs[i]) + self._offset(inputs[i], 1 / 16, dtype)
            point[i] = np.asarray(moved).astype(dtype)
        return min(
            verdicts, key=lambda v: (["differs", "flat", "unclear"].index(v.status), v.error)
        )


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([exact(x).ravel() for x in arrays])


def _narrowest(arrays: list[Array]) -> DType:
    return max((x.dtype for x in arrays), key=epsilon)


def assert_gradient_checks(
    f: Checked,
    inputs: Sequence[Any],
    *,
    grad: Checked | None = None,
    wrt: int | Sequence[int] | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Fail unless f's gradient agrees with finite differences.

    `grad(cotangent, *inputs)` is your own gradient, and returns one for each input. Without it,
    the gradient is that of `dnn.vjp`, PyTorch or JAX. `wrt` gives the positions of the inputs to
    check; the default is every float array.
    """
    __tracebackhide__ = True
    values = as_inputs(NAME, inputs)
    check_tolerances(NAME, rtol=rtol)
    if rtol == 0:
        raise ValueError(f"{NAME}: rtol must be above 0, since differences are never exact")
    floats = [i for i, x in enumerate(values) if is_float_array(x)]
    chosen = floats if wrt is None else np.atleast_1d(wrt).tolist()
    if not chosen or not set(chosen) <= set(floats):
        raise ValueError(f"{NAME}: cannot check inputs {chosen}; the float arrays are {floats}")
    flat = 0
    with np.errstate(all="ignore"):
        check = Check(f, values, grad, chosen, rtol, seed)
        for i in chosen:
            verdict = check.verdict(values, i)
            flat += verdict.status == "flat"
            if verdict.status == "differs":
                raise AssertionError(
                    f"{NAME}: the gradient of input {i} is wrong: {verdict.detail}"
                )
            if verdict.status == "unclear":
                raise AssertionError(
                    f"{NAME}: differences cannot measure the gradient of input {i}: f is too rough "
                    "there, or too coarsely rounded; try smaller inputs or a larger rtol"
                )
    if flat == len(chosen):
        raise FlatGradient(f"{NAME}: the gradient is zero everywhere, which proves nothing")
