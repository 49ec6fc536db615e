"""The methods and operators of numpy.ndarray, on a tracer."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim
from onednn_ops.base.spec import Shape
from onednn_ops.core.tracer import Tracer
from onednn_ops.numpy_rules import RULES, rule_for
from onednn_ops.ops.movement import transpose


class TracedArray(Tracer, np.lib.mixins.NDArrayOperatorsMixin):
    """Subclasses give `shape` and `dtype`, and say what becomes of calls that we have no op for."""

    __slots__ = ()
    shape: Shape
    dtype: DType

    def left_to_numpy(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], why: str
    ) -> Any:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            if (rule := rule_for(function)).role == "writes":  # its translation changes nothing
                raise Refusal("it writes to an array")
            return rule.translate(args, kwargs)
        except Refusal as refusal:
            return self.left_to_numpy(function, args, kwargs, str(refusal))

    def __getitem__(self, key: Any) -> Any:
        return self.call(operator.getitem, key)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __pow__(self, exponent: Any) -> Any:
        base: Any = self
        root = type(exponent) is float and exponent == 0.5 and self.dtype.kind in "fV"
        return np.sqrt(base) if root else np.power(base, exponent)  # as ndarray does

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.call(np.matrix_transpose)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return self.call(np.reshape, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return self.call(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self if not copy and dtype == self.dtype else self.call(np.astype, dtype)

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        return self.call(np.clip, min, max, **kwargs)

    def copy(self, order: str = "C") -> Any:
        return transpose(self, range(self.ndim)) if order == "C" else self.call(np.copy, order)

    def flatten(self) -> Any:
        return self.copy().reshape(-1)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.call(function, *args, **kwargs)


for _rule in RULES.values():
    if _rule.method and callable(_rule.function):
        setattr(TracedArray, _rule.function.__name__, _method(_rule.function))
