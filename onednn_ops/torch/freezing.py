"""Which weights are frozen into a program, and when it is built again.

Dynamo hands a graph its weights on every call, and one graph serves every instance of a class. So
there is a program for each set of parameters, which lasts as long as they do. A weight that keeps
changing is fed like any input, until it has come to rest.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.program import Program
from onednn_ops.torch.stamps import Stamp
from onednn_ops.torch.tensors import as_array

Args = Sequence[torch.Tensor]
Build = Callable[[Mapping[int, Array]], Program]  # from the frozen inputs, by position

PAYBACK_CALLS = 32  # about what building a program costs
PATIENCE = 3  # so many programs in a row may go before they have paid for themselves


def _picker(positions: Sequence[int]) -> Callable[[Args], Args]:
    return itemgetter(*positions) if len(positions) > 1 else lambda x: [x[i] for i in positions]


class _Watched:
    """The inputs at some positions, as they were."""

    def __init__(self, positions: Collection[int], args: Args) -> None:
        self.positions = sorted(positions)
        self.pick = _picker(self.positions)
        self.stamp = Stamp(self.pick(args))

    def changed(self, args: Args) -> set[int]:
        return {self.positions[i] for i in self.stamp.changed(self.pick(args))}


class _Version(NamedTuple):
    program: Program
    frozen: _Watched
    pick_fed: Callable[[Args], Args]


class _Instance:
    """What goes with one set of parameters."""

    def __init__(self, restless: set[int]) -> None:
        self.version: _Version | None = None
        self.calls = 0  # since the last build
        self.strikes: Counter[int] = Counter()
        self.restless = restless
        self.last_review: _Watched | None = None
        self.watchers: list[weakref.ref[torch.Tensor]] = []


class Freezer:
    def __init__(self, build: Build, weights: Collection[int]) -> None:
        self._build, self._weights = build, frozenset(weights)
        self._pick_owners: Callable[[Args], Args] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._short_lived = 0  # instances in a row that went after one call
        self._unfrozen: Program | None = None

    def __call__(self, args: Args) -> list[Array]:
        if self._pick_owners is None:
            # A buffer or an attribute may be replaced on every call, so it tells nothing.
            parameters = [i for i in self._weights if isinstance(args[i], torch.nn.Parameter)]
            self._pick_owners = _picker(parameters or [*self._weights])
        key = tuple(map(id, owners := self._pick_owners(args)))
        instance = self._instances.get(key) or self._admit(key, owners)
        version = instance.version
        instance.calls += 1
        if version is None or not version.frozen.stamp.fits(version.frozen.pick(args)):
            version = self._renew(instance, args)
        elif instance.restless and instance.calls % PAYBACK_CALLS == 0:
            version = self._review(instance, args) or version
        return version.program(*map(as_array, version.pick_fed(args)))

    def _admit(self, key: tuple[int, ...], owners: Args) -> _Instance:
        weak_self = weakref.ref(self)

        def forget(_: object) -> None:
            if (freezer := weak_self()) and (gone := freezer._instances.pop(key, None)):
                freezer._short_lived = 0 if gone.calls else freezer._short_lived + 1
                gone.watchers.clear()

        instance = _Instance({*self._weights} if self._short_lived >= PATIENCE else set())
        instance.watchers = [weakref.ref(owner, forget) for owner in owners]
        return self._instances.setdefault(key, instance)

    def _renew(self, instance: _Instance, args: Args) -> _Version:
        if version := instance.version:
            if instance.calls > PAYBACK_CALLS:
                instance.strikes.clear()
            instance.strikes.update(version.frozen.changed(args))
            instance.restless |= {i for i, n in instance.strikes.items() if n >= PATIENCE}
        return self._freeze(instance, args)

    def _review(self, instance: _Instance, args: Args) -> _Version | None:
        """Freeze again what has not changed since the last review."""
        last, instance.last_review = instance.last_review, _Watched(instance.restless, args)
        if not last or not (calm := {*last.positions} - last.changed(args)):
            return None
        instance.restless -= calm
        instance.strikes.clear()
        return self._freeze(instance, args)

    def _freeze(self, instance: _Instance, args: Args) -> _Version:
        frozen = _Watched(self._weights - instance.restless, args)
        if frozen.positions:
            program = self._build(dict(zip(frozen.positions, frozen.stamp.arrays, strict=True)))
        else:
            program = self._unfrozen = self._unfrozen or self._build({})
        fed = sorted({*range(len(args))}.difference(frozen.positions))
        instance.version = version = _Version(program, frozen, _picker(fed))
        instance.calls, instance.last_review = 0, None
        return version
