"""The parts of NumPy and SciPy that bypass a tracer, and random streams."""

import gc
import operator
import pickle
import random
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import is_float
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.arrays import Traced
from onednn_ops.jitting.reach import Reach, Slot
from onednn_ops.jitting.recording import ACTIVE, plain
from onednn_ops.ops.matmul import pack
from onednn_ops.ops.normalization import log_softmax, softmax

MODULES = {"numpy", "onednn_ops", "onednn_ops.numpy", "scipy", "scipy.special"}
CONVERTERS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
MAKERS = ("zeros", "ones", "empty", "full", "eye", "identity", "arange")
SPECIAL = {"softmax": softmax, "log_softmax": log_softmax}
# Streams whose state cannot be read, known by the names that lead to them.
ENTROPY = {"urandom", "SystemRandom", "Random", "secrets", "token_bytes", "randbelow", "uuid4"}
STREAMS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
    random.Random,
)


class Module(ModuleType):
    """Stands for a module in the traced function's globals."""

    def __init__(self, module: ModuleType) -> None:
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        # Other threads get the real thing, but for pack, which would refuse a stand-in.
        return stand_in(found) if ACTIVE.get() or found is pack else found

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)


def _seen_by_tracers(function: Callable[..., Any], makes: bool) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recording = ACTIVE.get()
        leaves = trees.flatten((args, kwargs))[0]
        if recording and any(isinstance(leaf, Traced) for leaf in leaves):
            return recording.call(function, args, kwargs, rule=None if makes else _converted)
        result = function(*args, **kwargs)
        return recording.buffer(result) if recording and makes else result

    return wrapper


def _converted(y: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    a = np.stack(a) if type(a) in (list, tuple) else a
    a = a if a.dtype == y.dtype else a.astype(y.dtype)
    return a if a.shape == y.shape else a.reshape(y.shape)


def _special(function: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(x: Any, axis: Any = None) -> Any:
        if isinstance(x, Traced):
            rule = (lambda y, x, axis: ours(x, axis)) if is_float(x.dtype) else None
            return x.recording.call(function, (x, axis), {}, rule)
        return ours(x, axis) if isinstance(x, Tracer) else function(x, axis)

    return wrapper


def _pack(w: Any) -> Any:
    """Packed inside the function, weights are frozen for one call only."""
    return w.copy() if isinstance(w, Traced) and ACTIVE.get() else pack(plain(w))


@cache
def _wrappers(special: Any, namespace: Any) -> dict[int, Any]:
    table: dict[int, Any] = {id(pack): _pack}
    for name in (*CONVERTERS, *MAKERS):
        wrapper = _seen_by_tracers(getattr(np, name), name in MAKERS)
        table[id(getattr(np, name))] = table[id(getattr(namespace, name))] = wrapper
    for name, ours in SPECIAL.items() if special else ():
        table[id(getattr(special, name))] = _special(getattr(special, name), ours)
    return table


def _memoised(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function under `functools.cache`, which must not be left holding tracers."""
    token = ACTIVE.set(None)
    try:
        result = function(*args, **kwargs)
    finally:
        ACTIVE.reset(token)
    for leaf in trees.flatten(result)[0]:
        if isinstance(leaf, Traced):
            function.cache_clear()
            leaf.recording.fail("it caches a value that is traced")
    return result


def stand_in(x: Any) -> Any:
    if type(x) is ModuleType:
        return Module(x) if x.__name__ in MODULES else x
    if type(x) is type(_wrappers):
        wrapper = wraps(x)(partial(_memoised, x))
        vars(wrapper).update(cache_info=x.cache_info, cache_clear=x.cache_clear)
        return wrapper
    return _wrappers(_imported("scipy.special"), _imported("onednn_ops.numpy") or np).get(id(x), x)


def _imported(name: str) -> ModuleType | None:
    """The module, unless it is absent or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(module and module.__spec__, "_initializing", False) else module


def original(x: Any) -> Any:
    return x.__wrapped__ if type(x) is Module else x


def library_slots(on_entropy: Callable[[], None]) -> list[Slot]:
    """Show unseeded generators being made, and serve imports that are inside the function."""

    def slot(module: Any, name: str, new: Any) -> Slot:
        scope = vars(module)
        get, put = partial(scope.get, name), partial(operator.setitem, scope, name)
        return Slot(get, put, scope[name], new)

    def randbits(count: int) -> int:
        on_entropy()
        return random.SystemRandom().getrandbits(count)

    slots = [slot(np.random.bit_generator, "randbits", randbits)]
    if special := sys.modules.get("scipy.special"):
        slots += (slot(special, name, stand_in(getattr(special, name))) for name in SPECIAL)
    return slots


def _streams(reach: Reach) -> list[Any]:
    """Also those that a cache or one of SciPy's objects holds, as a frozen distribution does."""
    found = {id(x): x for x in reach.opaque if isinstance(x, STREAMS)}
    level = [x for x in reach.opaque if type(x).__module__.startswith("scipy.")]
    level += (x for x in reach.found.values() if type(x) is type(_wrappers))
    for _ in range(5):
        level = [
            x
            for x in {id(x): x for x in gc.get_referents(*level)}.values()
            if not issubclass(type(x), type | ModuleType | FunctionType)
        ]
        found |= {id(x): x for x in level if issubclass(type(x), STREAMS)}
    return [*found.values()]


def random_states(reach: Reach) -> bytes:
    states: list[Any] = [np.random.get_state(legacy=False), random.getstate()]
    if "torch" in reach.names and (torch := sys.modules.get("torch")):
        states.append(torch.get_rng_state().numpy())
    states += (x for x in _streams(reach) if type(x) is not random.SystemRandom)
    return b"".join(map(pickle.dumps, states))


def draws_unseen(reach: Reach) -> bool:
    hidden = any(type(x) is random.SystemRandom for x in reach.opaque)
    # A quasi-random sequence moves on without drawing from any stream.
    hidden |= any(type(x).__module__ == "scipy.stats._qmc" for x in reach.opaque)
    # Given a stand-in, shuffle would swap rows as it swaps a list's items, and lose some.
    hidden |= "shuffle" in reach.names
    return hidden or not ENTROPY.isdisjoint(reach.names) or {"random", "seed"} <= reach.names
