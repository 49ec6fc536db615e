"""`jit`: plain NumPy code, traced into the compiler."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from onednn_ops.runtime import threads


def jit(
    f: Callable[..., Any] | None = None,
    precision: str = "fp32",
    keep_fp32: Collection[str] = (),
    strict: bool = False,
) -> Any:
    """f, compiled for each form of arguments that it is called with. Also a decorator.

    A function that cannot be traced runs as written, with one warning; with `strict` it raises
    UnsupportedError. `keep_fp32` names steps, as `explain()` and `precision.audit` give them.
    """
    if f is None:
        return partial(jit, precision=precision, keep_fp32=keep_fp32, strict=strict)
    with threads.building:  # a child forked in the middle of an import would wait for it for ever
        from onednn_ops.jitting.function import Jitted  # the compiler is slow to import

    return Jitted(f, precision, keep_fp32, strict)
