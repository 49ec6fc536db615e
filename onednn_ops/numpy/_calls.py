"""Chooses between NumPy and our operators for each call, and gives the result NumPy's form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, BOOL, F32, SCALARS, Array, bfloat16, rounds_to_bf16
from onednn_ops.base.errors import Refusal
from onednn_ops.base.settings import current
from onednn_ops.core.op import Op
from onednn_ops.numpy._standin import StandIn
from onednn_ops.numpy_rules import RULES, Rule
from onednn_ops.numpy_rules.rule import Payoff
from onednn_ops.ops.movement import transpose

ndarray, float32 = np.ndarray, np.float32
# bf16 is slow in NumPy, so our kernels are ahead sooner; most of all if it would have to be cast.
LEAST_BF16, LEAST_MIXED = 1 << 18, 1 << 14
PLAIN = SCALARS | {str, type(None)}
QUIET = {"ignore", "warn"}


def accelerated() -> dict[str, StandIn]:
    """By name. Aliases such as `abs` and `true_divide` stay aliases."""
    routes = [Route(rule, rule.payoff) for rule in RULES.values() if rule.payoff]
    stand_ins = {id(route.function): StandIn.of(route.function, route.entry()) for route in routes}
    return {name: stand_ins[id(f)] for name, f in vars(np).items() if id(f) in stand_ins}


class Route:
    """How calls of one of NumPy's functions are run."""

    def __init__(self, rule: Rule, payoff: Payoff) -> None:
        self.function: Any = rule.function
        self.is_ufunc = type(rule.function) is np.ufunc
        self.rule, self.payoff = rule, payoff
        self.arity, self.names, self.options = payoff.arity, payoff.names, payoff.options

    def entry(self) -> Callable[..., Any]:
        """The small path, spelled out on local names."""
        function, least, promising = self.function, self.payoff.least, self.payoff.promising
        floats = self.payoff.dtypes
        with_bf16, with_floats = self._with_bf16, self._with_floats
        small = min(self.payoff.bf16_in_numpy, LEAST_BF16)

        def call(*args: Any, **kwargs: Any) -> Any:
            for x in args or kwargs.values():
                if type(x) is ndarray:
                    if x.dtype is not F32 and x.dtype.type is bfloat16:
                        for y in args or (None,):
                            alike = type(y) is ndarray and (y.dtype is BF16 or y.dtype is BOOL)
                            if not alike or y.size >= small:
                                return with_bf16(args, kwargs)
                        break
                    if x.size >= least and x.dtype.type in floats and promising(args):
                        return with_floats(args, kwargs)
                elif type(x) is bfloat16:
                    return with_bf16(args, kwargs)
            if current().device != "auto":
                return with_floats(args, kwargs)
            return function(*args, **kwargs) if kwargs else function(*args)

        return call

    def _with_floats(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for x in args or kwargs.values():
            if type(x) is bfloat16 or (type(x) is ndarray and x.dtype.type is bfloat16):
                return self._with_bf16(args, kwargs)
        result = self._by_rule(args, kwargs, False)
        return self.function(*args, **kwargs) if result is None else result

    def _with_bf16(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        size, alike = 0, len(args) >= self.arity
        for x in args[: self.arity]:
            if type(x) is ndarray:
                size = x.size if x.size > size else size
                if x.dtype.type is bfloat16 or x.dtype.kind == "b":
                    continue
            alike = False
        if self.function is np.ascontiguousarray and alike and args[0].flags.c_contiguous:
            return self.function(*args, **kwargs)
        large = size >= (LEAST_BF16 if alike else LEAST_MIXED) or current().device != "auto"
        if large and (result := self._by_rule(args, kwargs, True)) is not None:
            return result
        if alike and size < self.payoff.bf16_in_numpy:
            return self.function(*args, **kwargs)
        return self._widely(args, kwargs)

    def _by_rule(self, args: Sequence[Any], kwargs: dict[str, Any], narrow: bool) -> Any:
        """Our result, or None if the call is NumPy's."""
        operands, device = args[: self.arity], current().device
        named = dict(zip(self.names, args[self.arity :], strict=False), **kwargs)
        if self.arity + len(named) != len(args) + len(kwargs) or len(args) < self.arity:
            return None
        always, out = narrow or device != "auto", named.get("out")
        for name in ("out", "dtype"):
            if name in self.names and named.get(name, 0) is None:
                del named[name]
        if self.is_ufunc:
            named.pop("out", None)
        if device == "numpy" or not named.keys() <= self.options:
            return None
        dtypes = (float32, *self.payoff.dtypes) if always else self.payoff.dtypes
        if not _are_plain(operands, dtypes) or not self.payoff.wins(always, *operands, **named):
            return None
        if not QUIET.issuperset(np.geterr().values()):  # only NumPy can raise on overflow
            return None
        try:
            if out is not None:
                # With no result to allocate, NumPy's arithmetic is as fast as ours.
                return self._into(out, operands) if always or self.payoff.costly else None
            assert self.rule.translation
            result = self.rule.translation(*operands, **named)
        except Refusal:
            return None
        if result.ndim > 1:
            return self._in_numpys_order(result, operands, named)
        return result if result.ndim or self.function is np.tensordot else result[()]

    def _into(self, out: Any, operands: Sequence[Any]) -> Any:
        """Only where the kernel writes straight into `out`: a copy would cost what we gain."""
        op, arrays = self.rule.translation, [x for x in operands if np.ndim(x)]
        if type(op) is not Op or not op.formula or type(out) is not ndarray:
            return None
        if out.shape != np.broadcast(*operands).shape or not out.flags.carray:
            return None
        for x in arrays:
            apart = x is out or not np.may_share_memory(x, out)
            if x.dtype != out.dtype or x.dtype.kind == "i" or not x.flags.c_contiguous or not apart:
                return None
        return op(*operands, out=out)

    def _in_numpys_order(
        self, result: Array, operands: Sequence[Any], named: dict[str, Any]
    ) -> Array:
        """NumPy shows the memory order that it would choose on a corner of each operand."""
        ordered = all(type(x) is not ndarray or x.flags.c_contiguous for x in operands)
        usual = ordered and result.flags.c_contiguous and self.function not in (np.einsum, np.cross)
        if usual or self.function is np.ascontiguousarray:
            return result
        corners = [x[(slice(3),) * x.ndim] if type(x) is ndarray else x for x in operands]
        if self.function is np.einsum:  # which has no loop for bf16
            corners = [*map(_widened, corners)]
        named.pop("ddof", None)
        with np.errstate(all="ignore"):
            strides = self.function(*corners, **named).strides
        axes = sorted(range(result.ndim), key=lambda axis: -strides[axis])
        if result.transpose(axes).flags.c_contiguous:
            return result
        dense = transpose(result, axes)
        return dense.transpose(np.argsort(axes))

    def _widely(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The bf16 rule round NumPy's own function: widen, compute, and round once."""
        function, out, others = self.function, None, []
        wide: list[Any] = []
        if len(args) > self.arity or (kwargs and not kwargs.keys() <= self.options):
            named = dict(zip(self.names, args[self.arity :], strict=False), **kwargs)
            out = named.pop("out", None)
            if self.is_ufunc and type(out) is tuple and len(out) == 1:
                out = out[0]
            unusual = named.get("dtype") is not None or (self.is_ufunc and named)
            if unusual or not (out is None or type(out) is ndarray):
                return function(*args, **kwargs)
        for x in args:
            if type(x) is ndarray or isinstance(x, np.generic):
                if x.dtype.type is bfloat16:
                    x = x.astype(F32)
                else:
                    others.append(x.dtype)
            elif type(x) not in PLAIN:
                if type(x) not in (list, tuple):
                    return function(*args, **kwargs)
                if len(wide) < self.arity and function is not np.einsum:  # values, not axes
                    others.append(np.asarray(x).dtype)
            wide.append(x)
        if kwargs and not kwargs.keys() <= self.options:
            others += [x.dtype for x in kwargs.values() if type(x) is ndarray]
            kwargs = {name: _widened(out if name == "out" else x) for name, x in kwargs.items()}
        if function is np.sum and wide and type(wide[0]) is ndarray and "keepdims" not in kwargs:
            function = np.ndarray.sum  # its shorter way in pays for the casts
        result = function(*wide, **kwargs)
        if out is not None:
            if result is not out:
                np.copyto(out, result, casting="unsafe")
            return out
        if others and not rounds_to_bf16([BF16, *others]):
            return result
        if type(result) is ndarray and result.dtype == F32:
            return result.astype(BF16)
        return bfloat16(result) if type(result) is float32 else result


def _widened(x: Any) -> Any:
    return x.astype(F32) if type(x) is ndarray and x.dtype.type is bfloat16 else x


def _are_plain(operands: Sequence[Any], floats: Sequence[type]) -> bool:
    """Whether these are numbers and ordinary arrays of the types that our kernels read."""
    arrays = False
    for x in operands:
        if type(x) is ndarray:
            kind = x.dtype.type
            if not (kind in floats or kind is bfloat16 or kind is np.bool_):
                return False
            if not (x.size and x.ndim and x.dtype.isnative and x.flags.aligned):
                return False
            arrays = arrays or kind is not np.bool_
        elif type(x) not in (float, int, str, float32, bfloat16, type(None)):
            return False
    return arrays
