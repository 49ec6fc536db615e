"""Calls the code under test, whichever framework it is written in, on copies of its inputs."""

import io
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from onednn_ops import workspace
from onednn_ops.base.dtypes import BF16, SCALARS, Array, DType, is_float
from onednn_ops.base.settings import Call, device, record
from onednn_ops.core.operands import as_operand
from onednn_ops.testing import forms, trees

Checked = Callable[..., Any] | workspace.Operator  # the code under test, or its reference

# What NumPy reports where C has no defined answer, or traps.
UNDEFINED = re.compile(r"encountered in (scalar )?(cast|floor_divide|remainder|fmod|divmod)")


def on_device(name: str | None) -> AbstractContextManager[None]:
    """With no name, the device in force stays."""
    return nullcontext() if name is None else device(name)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def is_float_array(value: Any) -> bool:
    return is_array(value) and is_float(value.dtype)


def as_inputs(name: str, inputs: object) -> list[Any]:
    """Tensors become arrays; numbers, None and the like are passed on as they are."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"{name}: inputs must be a list of arrays, got {type(inputs).__name__}")
    values: list[Any] = [as_operand(name, x) if hasattr(x, "__dlpack__") else x for x in inputs]
    for i, x in enumerate(values):
        if is_array(x) and x.dtype == np.uint16 and x.size > 1 and not x.any():
            raise AssertionError(
                f"{name}: input {i} is uint16 and all zeros, which proves nothing; "
                "for bf16 data use x.astype(onednn_ops.bfloat16)"
            )
    return values


def leaves(result: object) -> list[Any]:
    return [leaf for _, leaf in trees.result_leaves(result)]


def as_results(result: object) -> list[Array]:
    """Copies, since the code under test may use its buffer again."""
    return [np.array(as_operand("result", leaf)) for leaf in leaves(result)]


def with_floats_as(dtype: DType, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with narrower floats widened to `dtype`."""
    return [
        x.astype(dtype) if is_float_array(x) and x.itemsize < dtype.itemsize else x for x in inputs
    ]


def to_framework(framework: str, x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(to_framework(framework, item) for item in x)
    if framework == "numpy" or not is_array(x):
        return x
    odd_strides = any(stride < 0 or stride % x.itemsize for stride in x.strides)
    if odd_strides or not x.flags.aligned or not x.dtype.isnative:
        x = np.array(x, x.dtype.type, order="C")
    module = sys.modules[framework]
    if framework == "jax":
        return module.numpy.asarray(x)
    if x.dtype == BF16:
        return module.from_numpy(x.view(np.int16)).view(module.bfloat16)
    return module.from_numpy(x)


def _framework_of(result: object) -> str:
    for name, kind in ("torch", "Tensor"), ("jax", "Array"):
        tensor = getattr(sys.modules.get(name), kind, ())
        if any(isinstance(leaf, tensor) for leaf in leaves(result)):
            return name
    return "numpy"


class Run(NamedTuple):
    results: list[Array]
    calls: list[Call]
    written: list[int]  # the inputs that changed, and should not have
    paths: Sequence[trees.Path] = ()  # where in the returned value each result stood
    updated: Sequence[Array] = ()  # the inputs that are written on purpose, afterwards
    overrun: Sequence[int] = ()  # the inputs beside which memory changed
    undefined: bool = False  # whether NumPy made an integer of NaN, or divided one by zero
    numbers: Sequence[int] = ()  # the results that were Python's own

    def picked(self, which: Sequence[int]) -> "Run":
        results, paths = [self.results[i] for i in which], [self.paths[i] for i in which]
        return self._replace(results=results, paths=paths)

    def beside(self, expected: "Run") -> "Run":
        """With its results in the order of another run's. Raises `DifferentKeys`."""
        return self.picked(trees.paired(self.paths, expected.paths))


class Subject:
    """A callable or an Operator. Its first call settles which kind of tensor it is given."""

    def __init__(self, f: Checked, own_device: bool = True, writes: Sequence[int] = ()) -> None:
        self.device, self.framework, self.writes = None, "", writes
        if isinstance(f, workspace.Operator):
            self.device, self.framework = f.device if own_device else None, "numpy"
            f = workspace.as_function(f)
        if not callable(f):
            raise TypeError(f"expected a callable or an Operator, got {f!r}")
        self.f: Callable[..., Any] = f

    def _call(self, framework: str, inputs: Sequence[Any]) -> tuple[Run, str]:
        copies = {i: forms.fenced(x) for i, x in enumerate(inputs) if is_array(x)}
        log = io.StringIO()
        # Awkward inputs are meant to overflow, and a warning is no verdict.
        with warnings.catch_warnings(), np.errstate(all="log", under="ignore", call=log):
            warnings.simplefilter("ignore")
            args = [to_framework(framework, copies.get(i, x)) for i, x in enumerate(inputs)]
            with on_device(self.device), record() as calls:
                result = self.f(*args)
        changed = [i for i, x in copies.items() if x.tobytes() != inputs[i].tobytes()]
        found = trees.result_leaves(result)
        run = Run(
            as_results(result),
            calls,
            written=[i for i in changed if i not in self.writes],
            paths=[path for path, _ in found],
            updated=[as_results(args[i])[0] for i in self.writes],
            overrun=[i for i, x in copies.items() if not forms.fence_is_intact(x)],
            numbers=[i for i, (_, x) in enumerate(found) if type(x) in SCALARS],
            undefined=bool(UNDEFINED.search(log.getvalue())),
        )
        return run, framework if result is None and self.writes else _framework_of(result)

    def run(self, inputs: Sequence[Any]) -> Run:
        if self.framework:
            return self._call(self.framework, inputs)[0]
        try:
            run, returned = self._call("numpy", inputs)
        except (TypeError, AttributeError, ValueError, RuntimeError) as refusal:
            for framework in filter(sys.modules.get, ("torch", "jax")):
                try:
                    run, returned = self._call(framework, inputs)
                except Exception as error:
                    if hasattr(refusal, "add_note") and str(error) != str(refusal):
                        refusal.add_note(f"With {framework} tensors: {error!r:.300}")
                    continue
                if returned == framework:
                    self.framework = framework
                    return run
            raise
        # JAX takes NumPy arrays too, but not in every memory form.
        self.framework = "jax" if returned == "jax" else "numpy"
        return run


def run_with_warmup(f: Checked, *args: Any, warmup: int = 10, **kwargs: Any) -> Any:
    """Call `f` `warmup` times to fill every cache, and return the result of one more call."""
    if not isinstance(warmup, int | np.integer) or warmup < 0:
        raise ValueError(f"run_with_warmup: warmup must be a count, got {warmup!r}")
    subject = Subject(f)
    with on_device(subject.device):
        for _ in range(warmup):
            subject.f(*args, **kwargs)
        return subject.f(*args, **kwargs)
